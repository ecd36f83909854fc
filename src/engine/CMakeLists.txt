shunter_layer(engine
  SOURCES
    engine.cpp mailbox.cpp memory_plan.cpp options.cpp page_pool.cpp rank.cpp request_check.cpp scheduler.cpp
    step_buffers.cpp step_runner.cpp worker.cpp
  USES shunter_model)
add_library(shunter::engine ALIAS shunter_engine)
