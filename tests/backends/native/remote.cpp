// Runs the kernels in a program of their own, which an emulator or a sanitizer can wrap.
// test_builds.py talks to it.
//
// A request is 64-bit words: the kernel's number, the thread count, the job, and the blocks of
// memory that it points into. Each block is allocated at its exact size, so that AddressSanitizer
// sees any step outside it. The answer is the blocks again.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "library.cpp"

namespace {

Index read_word() {
    Index word;
    if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
    return word;
}

template <class Job>
int call(int (*kernel)(const Team*, const Job*), const Team& team,
         const std::vector<Index>& words) {
    Job job;
    if (words.size() * sizeof(Index) != sizeof job)
        return 1;  // jobs.py does not mirror this struct
    std::memcpy(&job, words.data(), sizeof job);
    return kernel(&team, &job);
}

}  // namespace

int main() {
    const Index sizes[] = {vector_lanes(), panel_channels()};
    std::fwrite(sizes, sizeof sizes, 1, stdout);
    while (std::fflush(stdout) == 0) {
        const Index kernel = read_word();
        const Team team{
            [](void (*work)(void*), void* argument, unsigned, unsigned) { work(argument); },
            read_word()};
        std::vector<std::vector<char>> blocks(read_word());
        for (auto& block : blocks) {
            block = std::vector<char>(read_word());
            if (std::fread(block.data(), 1, block.size(), stdin) != block.size()) return 1;
        }
        std::vector<Index> words(read_word());
        for (Index& word :
             words) {  // each comes as a value, and the number of the block that it is an offset in
            word = read_word();
            if (const Index block = read_word())
                word += reinterpret_cast<Index>(blocks[block - 1].data());
        }
        if (kernel == 0   ? call(pack_filters, team, words)
            : kernel == 1 ? call(convolve, team, words)
            : kernel == 2 ? call(batch_norm, team, words)
            : kernel == 3 ? call(pointwise, team, words)
                          : call(max_pool, team, words))
            return 1;
        for (const auto& block : blocks) std::fwrite(block.data(), 1, block.size(), stdout);
    }
}
