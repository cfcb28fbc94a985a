// The scheduler's policy: which sequences join a step, and with how many tokens.
#include <algorithm>
#include <stdexcept>

#include "scheduler.h"

namespace mbuild {

Step Scheduler::plan() {
  if (in_flight_.size() > 1) throw std::logic_error("plan() may run only one step ahead");
  Plan plan;
  plan.budget = limits_.max_batch_tokens;
  plan.logit_rows = max_logit_rows_;
  plan.chunks.reserve(running_.size() + 1);
  Step& step = plan.step;
  for (auto* array : {&step.sequence_offsets, &step.tokens, &step.positions, &step.sample_rows,
                      &step.sample_offsets, &step.draft_counts}) {
    array->reserve(running_.size() + 1);
  }

  for (int64_t i = 0; i < std::ssize(running_) && plan.budget > 0; ++i) {
    const int32_t pending = running_[i]->pending_tokens();
    if (pending > 1) plan.prefills.push_back(running_[i]);
    if (pending == 1)
      extend(plan, running_[i], plan.budget,
             std::ssize(running_) - 1 - i + std::ssize(plan.prefills));
  }
  plan_prefills(plan);

  for (const ScoredSpan& span : step.scored_spans) {
    for (int32_t i = 0; i < span.count; ++i) step.sample_rows.push_back(span.first_row + i);
  }
  list_pages(plan.chunks, step);
  peak_pages_ = std::max(peak_pages_, stats().used_pages);
  if (!plan.chunks.empty()) in_flight_.push_back(std::move(plan.chunks));
  ++steps_;
  return std::move(step);
}

// Prefills take the budget in order of arrival. One that cannot finish in this step gives up to
// half of its budget to prompts that are at most half as long, so it is slowed but never starved.
void Scheduler::plan_prefills(Plan& plan) {
  while (plan.budget > 0 && plan.logit_rows > 0) {
    if (!waiting_.empty()) {
      const SequencePtr first = waiting_.begin()->second;
      const bool is_next = plan.prefills.empty() || first->arrival < plan.prefills.front()->arrival;
      if (is_next && admit(plan, first, INT32_MAX)) plan.prefills.push_front(first);
    }
    if (plan.prefills.empty()) break;
    const SequencePtr oldest = std::move(plan.prefills.front());
    plan.prefills.pop_front();
    if (oldest->pending_tokens() > std::min(plan.budget, tokens_with_logits(plan, *oldest))) {
      // An odd token or row goes to each side in turn, which matters when it is the only one.
      const auto half = [&](int64_t count) { return (count + steps_ % 2) / 2; };
      const int64_t rows = plan.logit_rows - half(plan.logit_rows);
      const int64_t scored = plan.scored_rows - half(plan.scored_rows);
      plan.logit_rows -= rows, plan.scored_rows -= scored;
      plan_shorter_prefills(plan, oldest->pending_tokens() / 2, half(plan.budget));
      plan.logit_rows += rows, plan.scored_rows += scored;
    }
    extend(plan, oldest, plan.budget, 0);
    // Later prompts would only hold pages, and miss this one's prefix in the cache.
    if (oldest->planned < oldest->length() && !oldest->paused &&
        oldest->scored.next < oldest->scored.end)
      return;
  }

  // The first waiting prompt may lack pages. Shorter ones pass it only while an older request still
  // runs, so that it cannot wait for ever.
  if (waiting_.empty() || running_.empty()) return;
  const Sequence& first = *waiting_.begin()->second;
  if (running_.front()->arrival < first.arrival) {
    plan_shorter_prefills(plan, first.uncached / 2, plan.budget);
  }
}

// Gives up to `budget` tokens to the prompts with at most `max_pending` to compute, shortest first.
void Scheduler::plan_shorter_prefills(Plan& plan, int32_t max_pending, int64_t budget) {
  for (const int64_t kept = plan.budget - budget; plan.budget > kept && plan.logit_rows > 0;) {
    const auto shortest = std::ranges::min_element(plan.prefills, {}, &Sequence::pending_tokens);
    SequencePtr next;
    if (shortest != plan.prefills.end() && (*shortest)->pending_tokens() <= max_pending) {
      next = *shortest;
    }
    if (!waiting_by_length_.empty()) {
      const SequencePtr waiting = waiting_by_length_.begin()->second;
      const int32_t limit = next ? next->pending_tokens() - 1 : max_pending;
      if (waiting->uncached <= limit && admit(plan, waiting, limit)) next = waiting;
    }
    if (!next) return;
    std::erase(plan.prefills, next);
    extend(plan, next, plan.budget - kept, 0);
  }
}

// Adds up to `budget` of a running sequence's tokens to the step.
void Scheduler::extend(Plan& plan, const SequencePtr& sequence, int64_t budget,
                       int64_t later_sequences) {
  const int64_t pending = sequence->pending_tokens();
  budget = std::min(budget, tokens_with_logits(plan, *sequence));
  if (pending == 0 || budget == 0 || sequence->arrival >= plan.starved) return;

  // Pages that an uncommitted step uses cannot be taken back.
  const auto room = [&] { return tables_.reachable(sequence->pages) - sequence->planned; };
  while (room() == 0 && in_flight_.empty() && running_.back() != sequence &&
         running_.back()->steps_in_flight == 0) {
    preempt_newest(plan);
  }
  if (room() < std::min(pending, budget)) plan.starved = sequence->arrival;

  // Draft tokens get only the budget that is left after one token for each later sequence.
  const int64_t drafts =
      sequence->planned < sequence->length()
          ? std::min<int64_t>({std::ssize(sequence->draft), budget - pending - later_sequences,
                               sequence->max_length - sequence->length() - 1})
          : 0;
  const int64_t num_tokens = std::min({pending + std::max<int64_t>(drafts, 0), budget, room()});
  if (num_tokens == 0) return;
  const int32_t scored_before = sequence->scored.next;
  plan.chunks.push_back(schedule(sequence, static_cast<int32_t>(num_tokens), plan.step));
  plan.budget -= num_tokens;
  plan.scored_rows -= sequence->scored.next - scored_before;
  plan.logit_rows -= sequence->scored.next - scored_before + plan.chunks.back().max_new_tokens();
}

// Returns how many of the sequence's tokens the step has enough rows of logits for.
int64_t Scheduler::tokens_with_logits(const Plan& plan, const Sequence& sequence) {
  const int64_t to_score = sequence.scored.end - sequence.scored.next;
  const int64_t rows = std::min(plan.logit_rows, plan.scored_rows);
  if (to_score > rows) return sequence.scored.next - sequence.planned + rows;
  const int64_t before_last = std::max(sequence.length() - 1 - sequence.planned, 0);
  return before_last + plan.logit_rows - to_score;
}

// Admits a waiting sequence if its whole prompt fits beside the other unfinished prefills. A
// prefill that ran out of pages halfway would be computed twice.
bool Scheduler::admit(const Plan& plan, const SequencePtr& sequence, int32_t max_pending) {
  if (plan.starved != INT64_MAX || std::ssize(running_) >= limits_.max_sequences) return false;
  const PageTables::Hit hit = look_up(*sequence);
  if (sequence->length() - hit.tokens > max_pending) {  // its cached prefix has been evicted
    dequeue(*sequence);
    enqueue(sequence);
    return false;
  }
  int64_t pages = tables_.needed(sequence->length()) - hit.shared_pages;
  for (const SequencePtr& other : running_) {
    if (other->pending_tokens() > 1) pages += tables_.missing(other->pages, other->length());
  }
  if (pages > tables_.pool().free_pages()) return false;

  tables_.attach(sequence->pages, hit);
  sequence->planned = hit.tokens;
  if (sequence->cached < 0) sequence->cached = hit.tokens;
  dequeue(*sequence);
  running_.insert(std::ranges::upper_bound(running_, sequence->arrival, {}, &Sequence::arrival),
                  sequence);
  return true;
}

void Scheduler::preempt_newest(Plan& plan) {
  const SequencePtr newest = std::move(running_.back());
  running_.pop_back();
  tables_.release(newest->pages);
  std::erase(plan.prefills, newest);
  plan.starved = std::min(plan.starved, newest->arrival);
  enqueue(newest);
  ++preemptions_;
}

}  // namespace mbuild
