#include "page_tables.h"

#include <algorithm>

namespace mbuild {
namespace {

int64_t pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace

int64_t pages_needed(std::span<const int32_t> windows, int64_t tokens) {
  int64_t pages = 0;
  for (const int32_t window : windows) {
    // At worst the current token opens a page, and the rest of the window lies before it.
    pages += window ? std::min(pages_for(tokens), pages_for(window - 1) + 1) : pages_for(tokens);
  }
  return pages;
}

PageTables::PageTables(int32_t pages, std::vector<int32_t> windows, bool prefix_cache)
    : windows_(std::move(windows)), caching_(prefix_cache), pool_(pages), cache_(pages, groups()) {}

int64_t PageTables::missing(const SequencePages& sequence, int32_t length) const {
  int64_t pages = needed(length);
  for (const PageTable& table : sequence.groups) pages -= std::ssize(table.pages);
  return std::max<int64_t>(pages, 0);
}

int32_t PageTables::first_visible_page(int group, int32_t position) const {
  return windows_[group] ? std::max(0, position - windows_[group] + 1) / kPageTokens : 0;
}

void PageTables::extend_prefixes(SequencePages& sequence, std::span<const int32_t> tokens) {
  if (!caching_) return;
  std::vector<Prefix>& prefixes = sequence.prefixes;
  if (sequence.salt && prefixes.empty() && tokens.size() >= kPageTokens) {
    // The salt is a page that comes before the prompt. Its -1s tell it from any page of tokens.
    std::array<int32_t, kPageTokens> page;
    page.fill(-1);
    std::ranges::copy(*sequence.salt, page.begin());
    const Prefix root = cache_.extend(kEmptyPrefix, page.data());
    prefixes.push_back(cache_.extend(root, tokens.data()));
    cache_.release(root);
  }
  while (prefixes.size() < tokens.size() / kPageTokens) {
    const Prefix parent = prefixes.empty() ? kEmptyPrefix : prefixes.back();
    prefixes.push_back(cache_.extend(parent, &tokens[prefixes.size() * kPageTokens]));
  }
}

PageTables::Hit PageTables::look_up(SequencePages& sequence, std::span<const int32_t> tokens) {
  extend_prefixes(sequence, tokens.first(tokens.size() - 1));
  std::vector<int32_t> cached_since(groups(), 0);
  int32_t best = 0;
  for (int32_t page = 0; page < std::ssize(sequence.prefixes); ++page) {
    bool usable = true;
    for (int group = 0; group < groups(); ++group) {
      if (cache_.find(sequence.prefixes[page], group) == kNoPage) cached_since[group] = page + 1;
      usable &= cached_since[group] <= first_visible_page(group, (page + 1) * kPageTokens);
    }
    if (usable) best = page + 1;
  }
  Hit hit{best * kPageTokens, 0};
  for (int group = 0; group < groups(); ++group) {
    for (int32_t page = first_visible_page(group, hit.tokens); page < best; ++page) {
      hit.shared_pages += pool_.references(cache_.find(sequence.prefixes[page], group)) > 0;
    }
  }
  return hit;
}

void PageTables::attach(SequencePages& sequence, const Hit& hit) {
  sequence.published = hit.tokens / kPageTokens;
  sequence.groups.assign(groups(), {});
  for (int group = 0; group < groups(); ++group) {
    PageTable& table = sequence.groups[group];
    table.first = first_visible_page(group, hit.tokens);
    while (table.end() < sequence.published) {
      table.pages.push_back(cache_.find(sequence.prefixes[table.end()], group));
      pool_.retain(table.pages.back());
    }
  }
}

int64_t PageTables::reachable(const SequencePages& sequence) const {
  return int64_t{sequence.groups[0].end() + pool_.free_pages() / groups()} * kPageTokens;
}

void PageTables::grow(SequencePages& sequence, int32_t length) {
  for (PageTable& table : sequence.groups) {
    while (table.end() < pages_for(length)) {
      table.pages.push_back(pool_.allocate());
      cache_.evict(table.pages.back());
    }
  }
}

void PageTables::advance(SequencePages& sequence, std::span<const int32_t> computed,
                         int32_t length) {
  extend_prefixes(sequence, computed);
  const auto position = static_cast<int32_t>(computed.size());
  for (int group = 0; group < groups(); ++group) {
    PageTable& table = sequence.groups[group];
    for (int32_t page = sequence.published; caching_ && page < position / kPageTokens; ++page) {
      cache_.insert(sequence.prefixes[page], group, table.pages[page - table.first]);
    }
    if (const int32_t behind = first_visible_page(group, position) - table.first; behind > 0) {
      for (const Page page : std::span(table.pages).first(behind)) release(page);
      table.pages.erase(table.pages.begin(), table.pages.begin() + behind);
      table.first += behind;
    }
    while (table.end() > pages_for(length)) {
      release(table.pages.back());
      table.pages.pop_back();
    }
  }
  sequence.published = position / kPageTokens;
}

void PageTables::release(SequencePages& sequence) {
  // Pages are freed from the end, in all groups together, so that eviction shortens a cached prefix
  // instead of leaving a hole in it.
  for (bool more = true; more;) {
    more = false;
    for (PageTable& table : sequence.groups) {
      if (table.pages.empty()) continue;
      release(table.pages.back());
      table.pages.pop_back();
      more = true;
    }
  }
  for (const Prefix prefix : sequence.prefixes) cache_.release(prefix);
  sequence.groups.clear();
  sequence.prefixes.clear();
  sequence.published = 0;
}

std::string PageTables::audit(const std::vector<const SequencePages*>& sequences) const {
  std::vector<int32_t> owners(pool_.size()), listed(pool_.size());
  for (const SequencePages* sequence : sequences) {
    for (const PageTable& table : sequence->groups) {
      for (const Page page : table.pages) ++owners[page];
    }
  }
  const std::vector<Page> free = pool_.free_list();
  if (std::ssize(free) != pool_.free_pages()) return "the free list is not as long as its count";
  for (const Page page : free) ++listed[page];
  for (Page page = 0; page < pool_.size(); ++page) {
    const auto violation = [&](const char* what) { return "page " + std::to_string(page) + what; };
    if (owners[page] != pool_.references(page)) return violation(" has the wrong reference count");
    if (listed[page] != (owners[page] == 0)) return violation(" is lost, or both free and owned");
    if (owners[page] > 1 && !cache_.holds(page)) return violation(" is shared but still writable");
  }
  return {};
}

}  // namespace mbuild
