// Parallel loops on PyTorch's own OpenMP threads, and the memory that they work in.
//
// A second thread pool would compete with PyTorch's, whose idle threads spin. So this library has
// none and is not compiled with OpenMP: the caller passes the address of GOMP_parallel in the
// runtime that PyTorch has loaded.
#pragma once

#include <cstring>
#include <new>

#include "vector.h"

constexpr Index kMaxTasksPerThread = 8;

struct Team {
    // The address of GOMP_parallel.
    void (*launch)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
    Index threads;

    // The number of tasks for work that can be cut anywhere at no cost.
    Index tasks() const { return threads * kMaxTasksPerThread; }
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
// on its number alone. Throws std::bad_alloc if a task did.
template <class Task>
void parallel_for(const Team& team, Index count, const Task& task) {
    struct Queue {
        const Task& task;
        Index count, next;
        bool out_of_memory;
    } queue{task, count, 0, false};
    auto work = [](void* argument) {
        Queue& shared = *static_cast<Queue*>(argument);
        try {
            for (Index index;
                 (index = __atomic_fetch_add(&shared.next, 1, __ATOMIC_RELAXED)) < shared.count;)
                shared.task(index);
        } catch (const std::bad_alloc&) {
            __atomic_store_n(&shared.out_of_memory, true, __ATOMIC_RELAXED);
        }
    };
    if (team.threads > 1 && count > 1)
        team.launch(work, &queue, static_cast<unsigned>(team.threads), 0);
    else
        work(&queue);
    if (queue.out_of_memory) throw std::bad_alloc();
}

// An uninitialised array that starts on a cache line.
template <class Element>
class Buffer {
  public:
    explicit Buffer(Index size)
        : bytes_(size * sizeof(Element)), data_(::operator new(bytes_, kAlignment)) {}
    ~Buffer() { ::operator delete(data_, kAlignment); }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;

    Element* data() const { return static_cast<Element*>(data_); }
    void clear() const { std::memset(data_, 0, bytes_); }

  private:
    static constexpr std::align_val_t kAlignment{kLineFloats * sizeof(float)};
    std::size_t bytes_;
    void* data_;
};
