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

void Scheduler::add(RequestId id, std::vector<int32_t> prompt, int32_t max_length,
                    ScoredRange scored, std::optional<CacheSalt> salt) {
  if (prompt.empty() || max_length <= std::ssize(prompt)) {
    throw std::invalid_argument("a request needs a prompt, and room for one token");
  }
  if (scored.next < 0 || scored.end >= std::ssize(prompt)) {
    throw std::invalid_argument("only positions before the prompt's last can be scored");
  }
  if (sequences_.contains(id)) throw std::invalid_argument("the request id is in use");
  // The last token is sampled but never computed.
  if (tables_.needed(max_length - 1) > limits_.pages) {
    throw std::invalid_argument("the request can never fit the page pool");
  }
  const auto sequence = std::make_shared<Sequence>();
  sequence->id = id;
  sequence->arrival = arrivals_++;
  sequence->tokens = std::move(prompt);
  sequence->max_length = max_length;
  sequence->scored = scored;
  sequence->pages.salt = salt;
  sequences_[id] = sequence;
  enqueue(sequence);
}

PageTables::Hit Scheduler::look_up(Sequence& sequence) {
  int32_t known = std::min(sequence.length(), sequence.confirmed);
  // A position that is still to be scored must be computed, even if it is cached.
  if (sequence.scored.next < sequence.scored.end) known = std::min(known, sequence.scored.next + 1);
  return tables_.look_up(sequence.pages, std::span(sequence.tokens).first(known));
}

void Scheduler::enqueue(const SequencePtr& sequence) {
  sequence->planned = 0;
  sequence->uncached = sequence->length() - look_up(*sequence).tokens;
  tables_.release(sequence->pages);  // a long queue must not pin its prompts in the prefix cache
  waiting_[sequence->arrival] = sequence;
  waiting_by_length_[{sequence->uncached, sequence->arrival}] = sequence;
}

void Scheduler::dequeue(const Sequence& sequence) {
  waiting_by_length_.erase({sequence.uncached, sequence.arrival});
  waiting_.erase(sequence.arrival);
}

void Scheduler::remove(RequestId id) {
  const auto entry = sequences_.extract(id);
  if (entry.empty()) return;
  const SequencePtr& sequence = entry.mapped();
  sequence->ended = true;
  if (std::erase(running_, sequence) == 0) dequeue(*sequence);
  if (sequence->steps_in_flight == 0) tables_.release(sequence->pages);
}

void Scheduler::propose(RequestId id, std::vector<int32_t> draft) {
  sequences_.at(id)->draft = std::move(draft);
}

void Scheduler::set_paused(RequestId id, bool paused) { sequences_.at(id)->paused = paused; }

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
  if (paused || length() >= pause_at) return 0;
  if (verifying) return 0;  // its next position depends on how many draft tokens are accepted
  if (planned < length()) return length() - planned;
  return length() + 1 < max_length ? 1 : 0;  // the token that is being sampled now
}

Scheduler::Chunk Scheduler::schedule(const SequencePtr& owner, int32_t num_tokens, Step& step) {
  Sequence& sequence = *owner;
  const int32_t start = sequence.planned, end = start + num_tokens, known = sequence.length();
  tables_.grow(sequence.pages, end);

  if (const int32_t count = std::min(end, sequence.scored.end) - sequence.scored.next; count > 0) {
    const auto row = static_cast<int32_t>(step.tokens.size()) + sequence.scored.next - start;
    step.scored_spans.push_back({sequence.id, sequence.scored.next, count, row});
    sequence.scored.next += count;
  }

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
  const bool token_is_awaited = chunk.samples && chunk.sequence->steps_in_flight > 1;
  if (std::ssize(tokens) > chunk.max_new_tokens() || (tokens.empty() && token_is_awaited)) {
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

std::vector<RequestId> Scheduler::running() const {
  std::vector<RequestId> ids;
  for (const SequencePtr& sequence : running_) {
    if (!sequence->paused) ids.push_back(sequence->id);
  }
  return ids;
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
