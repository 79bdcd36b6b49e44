tierflow_layer(optim
  SOURCES device_update.cpp fields.cpp gradient_buffers.cpp gradients.cpp pipeline.cpp
  LIBRARIES tierflow_store)
