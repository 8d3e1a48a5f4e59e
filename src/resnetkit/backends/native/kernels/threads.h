// Parallel loops on PyTorch's own OpenMP threads, and the memory that they work in.
//
// A second thread pool would compete with PyTorch's, whose idle threads spin. So this library has
// none and is not compiled with OpenMP: the caller passes the address of the function that starts a
// parallel region, in the runtime that PyTorch has loaded.
//
// Nor does it use C++'s runtime, which would take minutes to compile at each install. There are
// thus no exceptions, and code that makes a Buffer must ask the Team whether memory ran out.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "vector.h"

constexpr Index kMaxTasksPerThread = 8;

using ThreadWork = void (*)(void* argument);

// The threads of one call into the library.
class Team {
  public:
    const Index threads;

    Team(void* launcher, Index threads) : threads(threads), launcher_(launcher) {}

    // The number of tasks for work that can be cut anywhere at no cost.
    Index tasks() const { return threads * kMaxTasksPerThread; }

    bool out_of_memory() const { return __atomic_load_n(&out_of_memory_, __ATOMIC_RELAXED); }
    void note_out_of_memory() const { __atomic_store_n(&out_of_memory_, true, __ATOMIC_RELAXED); }

    // Calls work(argument) on every thread, and waits for them.
    void launch(ThreadWork work, void* argument) const {
#ifdef _WIN32
        // The launcher is Intel's __kmpc_fork_call, which uses as many threads as torch has set.
        using Region = void (*)(int*, int*, ThreadWork, void*);
        using ForkCall = void (*)(const void* location, int argument_count, Region, ...);
        constexpr int kFromCompiler = 2;
        static const struct {
            int reserved, flags, more_reserved[2];
            const char* source;
        } location{0, kFromCompiler, {}, ";unknown;unknown;0;0;;"};
        const Region region = [](int*, int*, ThreadWork task, void* data) { task(data); };
        reinterpret_cast<ForkCall>(launcher_)(&location, 2, region, work, argument);
#else
        using GompParallel = void (*)(ThreadWork, void*, unsigned threads, unsigned flags);
        reinterpret_cast<GompParallel>(launcher_)(work, argument, threads, 0);
#endif
    }

  private:
    void* const launcher_;
    mutable bool out_of_memory_ = false;
};

struct Range {
    Index begin, end;

    Index size() const { return end - begin; }

    // The intersection with [0, size).
    Range within(Index size) const {
        const Index first = min(max(begin, 0), size);
        return {first, max(first, min(end, size))};
    }

    // One of `parts` consecutive parts, whose sizes differ by 1 at most.
    Range part(Index index, Index parts) const {
        return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
    }
};

// Calls task(0) to task(count - 1), each on whichever thread is free. A task's result must depend
// on its number alone. No task starts once memory has run out.
template <class Task>
void parallel_for(const Team& team, Index count, const Task& task) {
    struct Queue {
        const Team& team;
        const Task& task;
        Index count, next;
    } queue{team, task, count, 0};
    auto work = [](void* argument) {
        Queue& shared = *static_cast<Queue*>(argument);
        while (!shared.team.out_of_memory()) {
            const Index index = __atomic_fetch_add(&shared.next, 1, __ATOMIC_RELAXED);
            if (index >= shared.count) return;
            shared.task(index);
        }
    };
    if (team.threads > 1 && count > 1)
        team.launch(work, &queue);
    else
        work(&queue);
}

// An uninitialised array that starts on a cache line. If there is no room for it, `team` is told.
template <class Element>
class Buffer {
  public:
    Buffer(const Team& team, Index size)
        : bytes_(size * sizeof(Element)), allocation_(malloc(bytes_ + kLineBytes)) {
        if (!allocation_) team.note_out_of_memory();
    }
    ~Buffer() { free(allocation_); }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;

    Element* data() const { return data_; }
    void clear() const {
        if (allocation_) memset(data_, 0, bytes_);
    }

  private:
    const size_t bytes_;
    void* const allocation_;
    Element* const data_ =
        reinterpret_cast<Element*>(round_up(reinterpret_cast<Index>(allocation_), kLineBytes));
};
