#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "page_tables.h"
#include "step.h"

namespace mbuild {

struct SchedulerLimits {
  int32_t pages;
  std::vector<int32_t> windows;  // one per layer group; 0 is full attention
  int64_t max_batch_tokens;
  int64_t max_sequences;
  bool prefix_cache;
};

struct SchedulerStats {
  int64_t waiting, running, total_pages, used_pages, peak_pages, preemptions;
};

// Decides what each step computes. It knows requests, tokens and pages, does no I/O, and is used
// from one thread.
class Scheduler {
 public:
  explicit Scheduler(SchedulerLimits limits);

  // The request ends by itself at `max_length` tokens, the prompt included.
  // A token from kImageToken up names an image, which is how the prefix cache tells them apart.
  // Throws std::invalid_argument if it could never fit the pool.
  void add(RequestId id, std::vector<int32_t> prompt, int32_t max_length);

  // Ends a request, if it has not ended. Its pages return once no planned step uses them.
  void remove(RequestId id);

  // Offers guesses at a request's next tokens. The next step verifies as many as fit.
  void propose(RequestId id, std::vector<int32_t> draft);

  // For a draft model, with no step uncommitted. Its own tokens are guesses, which `confirm`
  // replaces with those that really came next, keeping the cache of the ones that were right. From
  // then on the request stands still, but for one token after each `guess_next`.
  void confirm(RequestId id, const std::vector<int32_t>& tokens);
  void guess_next(RequestId id);

  // The next step, which may be planned while one is still uncommitted. An empty step is not
  // committed: it means that nothing can run before the next commit or add.
  Step plan();

  // Takes the tokens of the oldest uncommitted step, a list per sequence: none if it sampled
  // nothing, otherwise the accepted drafts and one more. The other drafts are rolled back.
  // Throws std::invalid_argument, having changed nothing, if they do not fit that step.
  void commit(const std::vector<std::vector<int32_t>>& tokens);

  // How much of its prompt the request found in the prefix cache.
  int32_t cached_tokens(RequestId id) const;

  SchedulerStats stats() const;

  // What is wrong with the pages, or nothing.
  std::string audit() const;

 private:
  struct Sequence {
    RequestId id;
    std::vector<int32_t> tokens, draft;
    int32_t max_length;
    int32_t planned = 0;            // tokens in the cache once every planned step has run
    int32_t cached = -1;            // set when first admitted
    int32_t confirmed = INT32_MAX;  // no page is published or left behind for a guess
    int32_t pause_at = INT32_MAX;
    int steps_in_flight = 0;
    int32_t awaited_sample = -1;  // where the newest planned step samples its next token
    bool verifying = false, ended = false;
    SequencePages pages;

    int32_t length() const { return static_cast<int32_t>(tokens.size()); }
    int32_t pending_rows() const;
    std::span<const int32_t> certain(int32_t count) const {
      // The last confirmed token may be computed again, so its page stays writable.
      return std::span(tokens).first(std::min(count, confirmed - 1));
    }
  };

  struct Chunk {
    std::shared_ptr<Sequence> sequence;
    int32_t start, rows, samples;
    std::vector<int32_t> draft;
  };

  bool admit();
  void preempt_newest();
  Chunk schedule(const std::shared_ptr<Sequence>& sequence, int32_t rows, Step& step);
  void list_pages(const std::vector<Chunk>& chunks, Step& step) const;
  void check(const Chunk& chunk, const std::vector<int32_t>& tokens) const;

  SchedulerLimits limits_;
  PageTables tables_;
  std::unordered_map<RequestId, std::shared_ptr<Sequence>> sequences_;
  // Both in order of arrival, and every running sequence is older than every waiting one.
  std::vector<std::shared_ptr<Sequence>> running_;
  std::deque<std::shared_ptr<Sequence>> waiting_;
  std::deque<std::vector<Chunk>> in_flight_;
  int64_t peak_pages_ = 0, preemptions_ = 0;
};

}  // namespace mbuild
