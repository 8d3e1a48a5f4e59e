// The library's entry points, whose arguments ../jobs.py mirrors. Each returns 0, or 1 if memory
// ran out.
#include "batch_norm.h"
#include "direct.h"
#include "pointwise.h"
#include "pooling.h"
#include "winograd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// jobs.py passes each job as 64-bit words, one for each field.
static_assert(sizeof(void*) == sizeof(Index) && sizeof(double) == sizeof(Index));
static_assert(sizeof(Team) == 2 * sizeof(Index));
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

template <class Work>
int status_of(const Work& work) {
    try {
        work();
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return 0;
}

}  // namespace

EXPORT int vector_lanes() { return kLanes; }
EXPORT int panel_channels() { return kPanel; }

EXPORT int pack_filters(const Team* team, const Packing* job) {
    return status_of([&] { pack(*team, *job); });
}

EXPORT int convolve(const Team* team, const Convolution* job) {
    return status_of([&] {
        switch (job->method) {
            case kDirect:
                return Direct::run(*team, *job);
            case kWinograd3:
                return Winograd<kTile3>::run(*team, *job);
            case kWinograd4:
                return Winograd<kTile4>::run(*team, *job);
            case kWinograd5:
#ifndef BF16  // it would round too much, so it is never asked for
                Winograd<kTile5>::run(*team, *job);
#endif
                return;
            case kStrided:
                return Winograd<kTileStrided>::run(*team, *job);
            case kStridedTransposed:
                return Winograd<kTileStridedTransposed>::run(*team, *job);
        }
    });
}

EXPORT int batch_norm(const Team*, const BatchNorm* job) {
    return status_of([&] { run_batch_norm(*job); });
}

EXPORT int pointwise(const Team* team, const Pointwise* job) {
    return status_of([&] { run_pointwise(*team, *job); });
}

EXPORT int max_pool(const Team* team, const Pooling* job) {
    return status_of(
        [&] { job->side == 2 ? run_pooling<2>(*team, *job) : run_pooling<3>(*team, *job); });
}
