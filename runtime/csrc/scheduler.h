// The continuous-batching scheduler, with chunked prefill, preemption and draft tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "page_tables.h"
#include "step.h"

namespace mbuild {

struct SchedulerLimits {
  int32_t pages;
  std::vector<int32_t> windows;  // one per KV cache group; 0 is full attention
  int64_t max_batch_tokens;
  int64_t max_sequences;
  bool prefix_cache;
};

// The prompt positions whose logits a request needs, for its prompt's log-probabilities.
struct ScoredRange {
  int32_t next = 0, end = 0;
};

// A step scores at most this many positions, so a long prompt's logits are never held at once.
constexpr int64_t kMaxScoredRows = 256;

struct SchedulerStats {
  int64_t waiting, running, total_pages, used_pages, peak_pages, preemptions;
};

// Decides what each step computes. It knows requests, tokens and pages, does no I/O, and is used
// from one thread.
class Scheduler {
 public:
  explicit Scheduler(SchedulerLimits limits);

  // Queues a request, which ends by itself at `max_length` tokens, the prompt included.
  // A token from kImageToken up identifies an image, so that the prefix cache can tell images
  // apart. Throws std::invalid_argument if the request could never fit the pool.
  // Each position in `scored` is listed in one step's `scored_spans`, whatever the cache holds.
  void add(RequestId id, std::vector<int32_t> prompt, int32_t max_length, ScoredRange scored = {},
           std::optional<CacheSalt> salt = {});

  // Limits the rows of logits in a step. It must allow one for each running sequence.
  void limit_logit_rows(int64_t rows) { max_logit_rows_ = rows; }

  // Ends a request, if it has not ended. Its pages are freed once no planned step uses them.
  void remove(RequestId id);

  // Sets a request's draft tokens. The next step verifies as many as fit.
  void propose(RequestId id, std::vector<int32_t> draft);

  // A paused request keeps its seat and its pages, and joins no step.
  void set_paused(RequestId id, bool paused);

  // These two serve a draft model's scheduler, and need every step to be committed.
  //
  // `confirm` replaces the request's draft tokens with the target model's tokens, and keeps the KV
  // cache of those that matched. The request then pauses. Each `draft_next` lets it sample one
  // token.
  void confirm(RequestId id, const std::vector<int32_t>& tokens);
  void draft_next(RequestId id);

  // Plans the next step, which may happen while the previous one is uncommitted. An empty step
  // means that nothing can run before the next commit or add, and must not be committed.
  Step plan();

  // Records the tokens of the oldest uncommitted step, as one list per sequence. A list holds the
  // accepted draft tokens and one more, or is empty if the sequence sampled nothing. Rejected draft
  // tokens are rolled back. If no later step is planned, a list may be empty although a sample was
  // due. The sequence's last token is then computed again.
  // Throws std::invalid_argument, having changed nothing, if the tokens do not fit that step.
  void commit(const std::vector<std::vector<int32_t>>& tokens);

  // Returns how many of the request's prompt tokens were found in the prefix cache.
  int32_t cached_tokens(RequestId id) const;

  // Returns the requests that have a seat and are not paused, oldest first.
  std::vector<RequestId> running() const;

  SchedulerStats stats() const;

  // Checks the pages' invariants. Returns the first violation, or an empty string.
  std::string audit() const;

 private:
  struct Sequence {
    RequestId id;
    int64_t arrival;  // its place in the order of arrival
    std::vector<int32_t> tokens, draft;
    int32_t max_length;
    int32_t planned = 0;            // tokens in the cache once every planned step has run
    int32_t cached = -1;            // set when first admitted
    int32_t confirmed = INT32_MAX;  // tokens past this are a draft model's, and may change
    int32_t pause_at = INT32_MAX;   // a draft model's sequence waits at this length
    int32_t uncached =
        0;  // while it waits, the tokens that the prefix cache lacked when last asked
    int steps_in_flight = 0;
    int32_t awaited_sample = -1;  // where the newest planned step samples its next token
    bool verifying = false, paused = false, ended = false;
    ScoredRange scored;
    SequencePages pages;

    int32_t length() const { return static_cast<int32_t>(tokens.size()); }
    int32_t pending_tokens() const;

    // Returns those of the first `count` tokens whose pages may be published or leave the window.
    std::span<const int32_t> final_tokens(int32_t count) const {
      // The last confirmed token may be computed again, so its page stays writable.
      return std::span(tokens).first(std::min(count, confirmed - 1));
    }
  };

  using SequencePtr = std::shared_ptr<Sequence>;

  // One sequence's part of a planned step.
  struct Chunk {
    SequencePtr sequence;
    int32_t start, num_tokens;
    bool samples;  // false for an unfinished prefill
    std::vector<int32_t> draft;

    int32_t max_new_tokens() const { return samples ? static_cast<int32_t>(draft.size()) + 1 : 0; }
  };

  // A step while it is being planned.
  struct Plan {
    Step step;
    std::vector<Chunk> chunks;
    int64_t budget;                        // the tokens that the step can still take
    int64_t logit_rows;                    // the rows of logits that it can still take
    int64_t scored_rows = kMaxScoredRows;  // how many of those may be scored positions
    std::deque<SequencePtr> prefills;  // the running prefills that have had no turn, oldest first
    // The arrival of the oldest sequence that is short of pages. No newer one may take any.
    int64_t starved = INT64_MAX;
  };

  // These are in scheduler_policy.cpp, with plan().
  void plan_prefills(Plan& plan);
  void plan_shorter_prefills(Plan& plan, int32_t max_pending, int64_t budget);
  void extend(Plan& plan, const SequencePtr& sequence, int64_t budget, int64_t later_sequences);
  bool admit(const Plan& plan, const SequencePtr& sequence, int32_t max_pending);
  void preempt_newest(Plan& plan);

  PageTables::Hit look_up(Sequence& sequence);
  void enqueue(const SequencePtr& sequence);
  void dequeue(const Sequence& sequence);
  Chunk schedule(const SequencePtr& sequence, int32_t num_tokens, Step& step);
  static int64_t tokens_with_logits(const Plan& plan, const Sequence& sequence);
  void list_pages(const std::vector<Chunk>& chunks, Step& step) const;
  void check(const Chunk& chunk, const std::vector<int32_t>& tokens) const;

  SchedulerLimits limits_;
  PageTables tables_;
  std::unordered_map<RequestId, SequencePtr> sequences_;
  std::vector<SequencePtr> running_;                                      // in order of arrival
  std::map<int64_t, SequencePtr> waiting_;                                // by arrival
  std::map<std::pair<int32_t, int64_t>, SequencePtr> waiting_by_length_;  // by uncached and arrival
  std::deque<std::vector<Chunk>> in_flight_;
  int64_t max_logit_rows_ = INT32_MAX;
  int64_t arrivals_ = 0, steps_ = 0, peak_pages_ = 0, preemptions_ = 0;
};

}  // namespace mbuild
