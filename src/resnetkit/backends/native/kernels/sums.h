// Two sums for each channel, over all the pixels of a batch: what BatchNorm needs in either
// direction.
//
// The order of additions is fixed by the shapes and the thread count, never by timing, so results
// repeat bit for bit. A task adds a few hundred values in single precision, then moves them to its
// own double-precision totals. At the end the tasks' totals are added in the tasks' order.
#pragma once

#include "threads.h"

constexpr Index kPixelsBetweenFlushes = 512;

class ChannelSums {
  public:
    // `result` is (2, channels), or null if nobody wants the sums.
    ChannelSums(const Team& team, double* result, Index channels, Index tasks)
        : team_(team),
          result_(result),
          channels_(channels),
          tasks_(tasks),
          totals_(team, result ? tasks * 2 * channels : 0) {
        totals_.clear();
    }

    // One task's running sums.
    class Part {
      public:
        Part(const ChannelSums& all, Index task)
            : channels_(all.channels_),
              totals_(all.result_ ? all.totals_.data() + task * 2 * channels_ : nullptr),
              recent_(all.team_, 2 * channels_) {
            recent_.clear();
        }

        INLINE void add(Index channel, Vec first, Vec second) const {
            add_to(recent_.data() + channel, first);
            add_to(recent_.data() + channels_ + channel, second);
        }

        void flush() const {
            if (!totals_) return;
            for (Index at = 0; at < 2 * channels_; at++) totals_[at] += recent_.data()[at];
            recent_.clear();
        }

      private:
        Index channels_;
        double* totals_;
        Buffer<float> recent_;
    };

    // Calls work(task, that task's Part) for every task, in parallel, and then writes the result.
    template <class Work>
    void collect(const Work& work) const {
        parallel_for(team_, tasks_, [&](Index task) {
            const Part part(*this, task);
            if (team_.out_of_memory()) return;
            work(task, part);
            part.flush();
        });
        if (!result_ || team_.out_of_memory()) return;
        memset(result_, 0, 2 * channels_ * sizeof(double));
        for (Index task = 0; task < tasks_; task++)
            for (Index at = 0; at < 2 * channels_; at++)
                result_[at] += totals_.data()[task * 2 * channels_ + at];
    }

  private:
    const Team& team_;
    double* result_;
    Index channels_, tasks_;
    Buffer<double> totals_;
};
