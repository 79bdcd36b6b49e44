tierflow_layer(store
  SOURCES activations.cpp block.cpp disk.cpp disk_queue.cpp edits.cpp
          home_io.cpp loader.cpp pieces.cpp
          store.cpp use_order.cpp weight_cache.cpp weight_file.cpp window.cpp
  LIBRARIES tierflow_trace tierflow_profile tierflow_memory tierflow_plan)
