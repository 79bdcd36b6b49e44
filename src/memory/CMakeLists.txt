tierflow_layer(memory SOURCES cgroups.cpp mapping.cpp system_memory.cpp LIBRARIES tierflow_base)
