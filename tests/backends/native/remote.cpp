// Runs a library of kernels in a program of its own, which an emulator or a sanitizer can wrap.
// test_builds.py talks to it, and gives the library's path as its argument.
//
// A request is 64-bit words: the kernel's number, the thread count, the blocks of memory that the
// job points into, and the job. Each block is allocated at its exact size, and so is the job, so
// that AddressSanitizer sees any step outside them. The answer is the blocks again.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

using Word = std::int64_t;
using Kernel = int (*)(const Word* threads, const Word* job);
const char* const kKernels[] = {"pack_filters", "convolve", "batch_norm", "pointwise", "max_pool"};

Word read_word() {
    Word word;
    if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
    return word;
}

// Stands in for GOMP_parallel.
void run_on_one_thread(void (*work)(void*), void* argument, unsigned, unsigned) { work(argument); }

}  // namespace

int main(int, char** arguments) {
    void* const library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return std::fputs(dlerror(), stderr), 1;
    for (const char* name : {"vector_lanes", "panel_channels"}) {
        const Word size = reinterpret_cast<int (*)()>(dlsym(library, name))();
        std::fwrite(&size, sizeof size, 1, stdout);
    }
    while (std::fflush(stdout) == 0) {
        const auto kernel = reinterpret_cast<Kernel>(dlsym(library, kKernels[read_word()]));
        const Word threads[] = {reinterpret_cast<Word>(run_on_one_thread), read_word()};
        std::vector<std::vector<char>> blocks(read_word());
        for (auto& block : blocks) {
            block = std::vector<char>(read_word());
            if (std::fread(block.data(), 1, block.size(), stdin) != block.size()) return 1;
        }
        // Each of the job's words comes as a value, and the number of the block that it is an
        // offset in.
        std::vector<Word> job(read_word());
        for (Word& word : job) {
            word = read_word();
            if (const Word block = read_word())
                word += reinterpret_cast<Word>(blocks[block - 1].data());
        }
        if (kernel(threads, job.data())) return 1;
        for (const auto& block : blocks) std::fwrite(block.data(), 1, block.size(), stdout);
    }
}
