// Continues a prompt of token ids with the engine alone: no Python and no tokenizer.

#include <shunter/engine.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: generate MODEL_FOLDER [LOAD_FORMAT]\n";
    return 2;
  }
  try {
    shunter::Engine engine({.model = argv[1], .load_format = argc == 3 ? argv[2] : "auto"});
    engine.submit({{.prompt = {1, 2, 3}, .sampling = {.max_tokens = 16, .temperature = 0}}});
    while (true) {
      for (const shunter::Output& output : engine.poll(std::chrono::seconds(1))) {
        if (output.finish == shunter::FinishReason::kError) throw shunter::Error(output.error);
        std::cout << "token " << output.token << ", log-probability " << output.logprob << '\n';
        if (output.finish != shunter::FinishReason::kNone) return 0;
      }
    }
  } catch (const shunter::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
