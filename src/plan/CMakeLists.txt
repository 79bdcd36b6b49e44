tierflow_layer(plan SOURCES device_budget.cpp device_plan.cpp host_plan.cpp plan.cpp shard_plan.cpp sum_plan.cpp LIBRARIES tierflow_base)
