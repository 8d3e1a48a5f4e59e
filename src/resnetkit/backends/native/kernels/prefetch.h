// Loads memory that will be needed soon, a few cache lines at a time, while a matrix product keeps
// the processor busy.
//
// The transforms alone would wait for memory, and the products alone would leave it idle.
#pragma once

#include "maps.h"

class Prefetcher {
  public:
    // Asks for data[begin] to data[end - 1]. A null `data` is ignored.
    template <class Element>
    void add(const Element* data, Index begin, Index end) {
        if (!data || begin >= end) return;
        runs_[count_++] = {reinterpret_cast<const char*>(data + begin),
                           reinterpret_cast<const char*>(data + end)};
        lines_ += divide_up((end - begin) * sizeof(Element), kLineBytes);
    }

    void add(const Source& source, Index begin, Index end) {
        add(source.data, begin, end);
        add(source.forward_output, begin, end);
    }

    // Spreads all that was added over this many calls of step().
    void spread_over(Index steps) {
        lines_per_step_ = min(kMaxLinesPerStep, divide_up(lines_, steps));
    }

    INLINE void step() {
        if (!count_) return;
        Run& run = runs_[count_ - 1];
        const Index bytes = min(lines_per_step_ * kLineBytes, run.end - run.next);
        NO_UNROLL for (Index at = 0; at < bytes; at += kLineBytes)
            prefetch(run.next + at);
        if ((run.next += bytes) == run.end) count_--;
    }

  private:
    static constexpr int kMaxRuns = 8;
    static constexpr Index kMaxLinesPerStep = 32;
    struct Run {
        const char *next, *end;
    };
    Run runs_[kMaxRuns] = {};
    int count_ = 0;
    Index lines_ = 0, lines_per_step_ = 0;
};
