// The library's entry points, whose arguments ../jobs.py mirrors. Each returns 0, or 1 if memory
// ran out.
#include "batch_norm.h"
#include "direct.h"
#include "pointwise.h"
#include "pooling.h"
#include "winograd.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

struct Threads {
    void* launcher;  // see Team::launch
    Index count;
};

// jobs.py passes each job as 64-bit words, one for each field.
static_assert(sizeof(void*) == sizeof(Index) && sizeof(double) == sizeof(Index));
static_assert(sizeof(Threads) == 2 * sizeof(Index));
static_assert(sizeof(Packing) == 11 * sizeof(Index));
static_assert(sizeof(Convolution) == 44 * sizeof(Index));
static_assert(sizeof(BatchNorm) == 14 * sizeof(Index));
static_assert(sizeof(Pointwise) == 13 * sizeof(Index));
static_assert(sizeof(Pooling) == 18 * sizeof(Index));

namespace {

constexpr auto kTile3 = minimal_filtering<3, 3>();
constexpr auto kTile4 = minimal_filtering<4, 3>();
[[maybe_unused]] constexpr auto kTile5 = minimal_filtering<5, 3>();
constexpr auto kTileStrided = strided_filtering<false>();
constexpr auto kTileStridedTransposed = strided_filtering<true>();

void run_convolution(const Team& team, const Convolution& job) {
    switch (job.method) {
        case kDirect:
            return Direct::run(team, job);
        case kWinograd3:
            return Winograd<kTile3>::run(team, job);
        case kWinograd4:
            return Winograd<kTile4>::run(team, job);
        case kWinograd5:
#ifndef BF16  // it would round too much, so it is never asked for
            Winograd<kTile5>::run(team, job);
#endif
            return;
        case kStrided:
            return Winograd<kTileStrided>::run(team, job);
        case kStridedTransposed:
            return Winograd<kTileStridedTransposed>::run(team, job);
    }
}

template <class Job>
int run(void (*kernel)(const Team&, const Job&), const Threads* threads, const Job* job) {
    const Team team(threads->launcher, threads->count);
    kernel(team, *job);
    return team.out_of_memory();
}

}  // namespace

EXPORT int vector_lanes() { return kLanes; }
EXPORT int panel_channels() { return kPanel; }

EXPORT int pack_filters(const Threads* threads, const Packing* job) {
    return run(pack, threads, job);
}

EXPORT int convolve(const Threads* threads, const Convolution* job) {
    return run(run_convolution, threads, job);
}

EXPORT int batch_norm(const Threads*, const BatchNorm* job) {
    run_batch_norm(*job);
    return 0;
}

EXPORT int pointwise(const Threads* threads, const Pointwise* job) {
    return run(run_pointwise, threads, job);
}

EXPORT int max_pool(const Threads* threads, const Pooling* job) {
    return run(job->side == 2 ? run_pooling<2> : run_pooling<3>, threads, job);
}
