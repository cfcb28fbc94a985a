#include "scheduler.h"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace mbuild {
namespace {

SchedulerLimits checked(SchedulerLimits limits) {
  if (limits.pages < 1 || limits.windows.empty() || std::ranges::min(limits.windows) < 0 ||
      limits.max_batch_tokens < 1 || limits.max_sequences < 1) {
    throw std::invalid_argument("the scheduler's limits must be positive");
  }
  return limits;
}

}  // namespace

Scheduler::Scheduler(SchedulerLimits limits)
    : limits_(checked(std::move(limits))),
      tables_(limits_.pages, limits_.windows, limits_.prefix_cache) {}

void Scheduler::add(RequestId id, std::vector<int32_t> prompt, int32_t max_length) {
  if (prompt.empty() || max_length <= std::ssize(prompt)) {
    throw std::invalid_argument("a request needs a prompt, and room for one token");
  }
  if (sequences_.contains(id)) throw std::invalid_argument("the request id is in use");
  // The last token is sampled but never computed.
  if (tables_.needed(max_length - 1) > limits_.pages) {
    throw std::invalid_argument("the request can never fit the page pool");
  }
  const auto sequence = std::make_shared<Sequence>();
  sequence->id = id;
  sequence->tokens = std::move(prompt);
  sequence->max_length = max_length;
  sequences_[id] = sequence;
  waiting_.push_back(sequence);
}

void Scheduler::remove(RequestId id) {
  const auto entry = sequences_.extract(id);
  if (entry.empty()) return;
  const std::shared_ptr<Sequence>& sequence = entry.mapped();
  sequence->ended = true;
  if (std::erase(running_, sequence) == 0) waiting_.erase(std::ranges::find(waiting_, sequence));
  if (sequence->steps_in_flight == 0) tables_.release(sequence->pages);
}

void Scheduler::propose(RequestId id, std::vector<int32_t> draft) {
  sequences_.at(id)->draft = std::move(draft);
}

void Scheduler::confirm(RequestId id, const std::vector<int32_t>& tokens) {
  Sequence& sequence = *sequences_.at(id);
  const int32_t known = std::min(sequence.confirmed, sequence.length());
  if (!in_flight_.empty() || known + std::ssize(tokens) >= sequence.max_length) {
    throw std::invalid_argument(
        "confirm() needs every step committed, and room for one more token");
  }
  const auto drafted = std::span(sequence.tokens).subspan(known);
  const auto accepted =
      static_cast<int32_t>(std::ranges::mismatch(drafted, tokens).in1 - drafted.begin());
  sequence.tokens.resize(known);
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  sequence.confirmed = sequence.pause_at = sequence.length();
  if (sequence.pages.groups.empty()) return;  // it is waiting
  sequence.planned = std::min({sequence.planned, known + accepted, sequence.length() - 1});
  tables_.advance(sequence.pages, sequence.final_tokens(sequence.planned), sequence.planned);
}

void Scheduler::draft_next(RequestId id) {
  Sequence& sequence = *sequences_.at(id);
  sequence.pause_at = sequence.length() + 1;
}

int32_t Scheduler::Sequence::pending_tokens() const {
  if (length() >= pause_at) return 0;
  if (verifying) return 0;  // its next position depends on how many draft tokens are accepted
  if (planned < length()) return length() - planned;
  return length() + 1 < max_length ? 1 : 0;  // the token that is being sampled now
}

// A sequence is admitted only after every older one has its whole prompt planned. So only the
// newest can be in prefill, and scheduling in order of arrival puts decodes first.
Step Scheduler::plan() {
  if (in_flight_.size() > 1) throw std::logic_error("plan() may run only one step ahead");
  Step step;
  std::vector<Chunk> chunks;
  chunks.reserve(running_.size() + 1);
  for (auto* array : {&step.sequence_offsets, &step.tokens, &step.positions, &step.sample_rows,
                      &step.sample_offsets, &step.draft_counts}) {
    array->reserve(running_.size() + 1);
  }
  int64_t budget = limits_.max_batch_tokens;
  const int64_t preemptions = preemptions_;

  for (size_t i = 0; budget > 0; ++i) {
    if (i == running_.size() && (preemptions_ > preemptions || !admit())) break;
    const std::shared_ptr<Sequence>& sequence = running_[i];
    const int64_t pending = sequence->pending_tokens();
    if (pending == 0) continue;

    // Pages that an uncommitted step uses cannot be taken back.
    const auto room = [&] { return tables_.reachable(sequence->pages) - sequence->planned; };
    while (room() == 0 && in_flight_.empty() && running_.back() != sequence) preempt_newest();

    // Draft tokens get only the budget that is left after one token for each later sequence.
    const int64_t spare = budget - pending - (std::ssize(running_) - 1 - int64_t(i));
    const int64_t drafts = sequence->planned < sequence->length()
                               ? std::min<int64_t>({std::ssize(sequence->draft), spare,
                                                    sequence->max_length - sequence->length() - 1})
                               : 0;
    const int64_t num_tokens = std::min({pending + std::max<int64_t>(drafts, 0), budget, room()});
    if (num_tokens > 0)
      chunks.push_back(schedule(sequence, static_cast<int32_t>(num_tokens), step));
    budget -= num_tokens;
    if (num_tokens < pending) break;  // a newer sequence must not take the next free pages
  }

  list_pages(chunks, step);
  peak_pages_ = std::max(peak_pages_, stats().used_pages);
  if (!chunks.empty()) in_flight_.push_back(std::move(chunks));
  return step;
}

// Admits the oldest waiting sequence if its whole prompt fits. A prefill that ran out of pages
// halfway would be computed twice.
bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) >= limits_.max_sequences) return false;
  Sequence& sequence = *waiting_.front();
  const auto known =
      std::span(sequence.tokens).first(std::min(sequence.length(), sequence.confirmed));
  const PageTables::Hit hit = tables_.look_up(sequence.pages, known);
  if (tables_.needed(sequence.length()) - hit.shared_pages > tables_.pool().free_pages()) {
    return false;
  }
  tables_.attach(sequence.pages, hit);
  sequence.planned = hit.tokens;
  if (sequence.cached < 0) sequence.cached = hit.tokens;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

void Scheduler::preempt_newest() {
  tables_.release(running_.back()->pages);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++preemptions_;
}

Scheduler::Chunk Scheduler::schedule(const std::shared_ptr<Sequence>& owner, int32_t num_tokens,
                                     Step& step) {
  Sequence& sequence = *owner;
  const int32_t start = sequence.planned, end = start + num_tokens, known = sequence.length();
  tables_.grow(sequence.pages, end);

  Chunk chunk{owner, start, num_tokens, false, {}};
  const int32_t awaited = sequence.awaited_sample;
  for (int32_t position = start; position < end; ++position) {
    if (position >= known - 1) {
      sequence.awaited_sample = static_cast<int32_t>(step.sample_rows.size());
      step.sample_rows.push_back(static_cast<int32_t>(step.tokens.size()));
      chunk.samples = true;
    }
    if (position < known) {
      const int32_t token = sequence.tokens[position];
      step.tokens.push_back(token < kImageToken ? token : kImageToken + step.image_rows++);
    } else if (start == known) {
      step.tokens.push_back(-1 - awaited);
    } else {
      chunk.draft.push_back(sequence.draft[position - known]);
      step.tokens.push_back(chunk.draft.back());
    }
    step.positions.push_back(position);
  }
  step.requests.push_back(sequence.id);
  step.sequence_offsets.push_back(static_cast<int32_t>(step.tokens.size()));
  step.sample_offsets.push_back(static_cast<int32_t>(step.sample_rows.size()));
  step.draft_counts.push_back(static_cast<int32_t>(chunk.draft.size()));

  sequence.planned = end;
  sequence.verifying = !chunk.draft.empty();
  ++sequence.steps_in_flight;
  return chunk;
}

void Scheduler::list_pages(const std::vector<Chunk>& chunks, Step& step) const {
  size_t listed = 0;
  for (const Chunk& chunk : chunks) {
    for (const PageTable& table : chunk.sequence->pages.groups) listed += table.pages.size();
  }
  step.page_table.reserve(listed);
  for (size_t group = 0; group < limits_.windows.size(); ++group) {
    for (const Chunk& chunk : chunks) {
      const PageTable& table = chunk.sequence->pages.groups[group];
      step.table_offsets.push_back(static_cast<int32_t>(step.page_table.size()) - table.first);
      step.page_table.insert(step.page_table.end(), table.pages.begin(), table.pages.end());
    }
  }
}

void Scheduler::check(const Chunk& chunk, const std::vector<int32_t>& tokens) const {
  if (chunk.sequence->ended) return;
  if (std::ssize(tokens) > chunk.max_new_tokens() || (tokens.empty() && chunk.samples)) {
    throw std::invalid_argument("a sequence got the wrong number of tokens");
  }
  if (!tokens.empty() && !std::equal(tokens.begin(), tokens.end() - 1, chunk.draft.begin())) {
    throw std::invalid_argument("an accepted token is not the one that was drafted");
  }
}

void Scheduler::commit(const std::vector<std::vector<int32_t>>& tokens) {
  if (in_flight_.empty() || tokens.size() != in_flight_.front().size()) {
    throw std::invalid_argument("the tokens do not match a planned step");
  }
  for (size_t i = 0; i < tokens.size(); ++i) check(in_flight_.front()[i], tokens[i]);

  for (size_t i = 0; i < tokens.size(); ++i) {
    const Chunk& chunk = in_flight_.front()[i];
    Sequence& sequence = *chunk.sequence;
    --sequence.steps_in_flight;
    if (sequence.ended) {
      if (sequence.steps_in_flight == 0) tables_.release(sequence.pages);
      continue;
    }
    const int32_t rejected = chunk.max_new_tokens() - static_cast<int32_t>(tokens[i].size());
    sequence.planned -= rejected;
    if (chunk.samples) {
      sequence.tokens.insert(sequence.tokens.end(), tokens[i].begin(), tokens[i].end());
      sequence.draft.clear();
      sequence.verifying = false;
    }
    tables_.advance(sequence.pages,
                    sequence.final_tokens(chunk.start + chunk.num_tokens - rejected),
                    sequence.planned);
    if (sequence.length() == sequence.max_length) remove(sequence.id);
  }
  in_flight_.pop_front();
}

int32_t Scheduler::cached_tokens(RequestId id) const {
  return std::max(0, sequences_.at(id)->cached);
}

SchedulerStats Scheduler::stats() const {
  const PagePool& pool = tables_.pool();
  return {std::ssize(waiting_), std::ssize(running_), pool.size(), pool.size() - pool.free_pages(),
          peak_pages_,          preemptions_};
}

std::string Scheduler::audit() const {
  std::set<const SequencePages*> owners;
  for (const auto& [id, sequence] : sequences_) owners.insert(&sequence->pages);
  for (const std::vector<Chunk>& chunks : in_flight_) {
    for (const Chunk& chunk : chunks) owners.insert(&chunk.sequence->pages);
  }
  return tables_.audit({owners.begin(), owners.end()});
}

}  // namespace mbuild
