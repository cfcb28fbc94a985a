#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "page_pool.h"
#include "prefix_cache.h"

namespace mbuild {

// One sequence's pages in one layer group. The pages before `first` have left the window.
struct PageTable {
  int32_t first = 0;
  std::vector<Page> pages;

  int32_t end() const { return first + static_cast<int32_t>(pages.size()); }
};

struct SequencePages {
  std::vector<PageTable> groups;
  std::vector<Prefix> prefixes;  // one for each whole page of known tokens
  int32_t published = 0;         // pages that the prefix cache has been offered
};

// The most pages that a sequence of `tokens` needs at once. A window of 0 is full attention.
int64_t pages_needed(std::span<const int32_t> windows, int64_t tokens);

// Gives sequences their pages, in every layer group, from one pool with a prefix cache.
class PageTables {
 public:
  PageTables(int32_t pages, std::vector<int32_t> windows, bool prefix_cache);

  struct Hit {
    int32_t tokens;
    int64_t shared_pages;  // in use by others, so they cost no free page
  };

  const PagePool& pool() const { return pool_; }
  int64_t needed(int64_t tokens) const { return pages_needed(windows_, tokens); }

  // The longest cached start of `tokens` that leaves at least one to compute.
  Hit look_up(SequencePages& sequence, std::span<const int32_t> tokens);

  // Gives a sequence with no pages those of a hit that was just looked up.
  void attach(SequencePages& sequence, const Hit& hit);

  // The length that the sequence could reach if it took every free page.
  int64_t reachable(const SequencePages& sequence) const;

  void grow(SequencePages& sequence, int32_t length);

  // Records that `computed` are in the cache for good: publishes their whole pages, and frees those
  // behind a window and those past `length`, which held rejected drafts.
  void advance(SequencePages& sequence, std::span<const int32_t> computed, int32_t length);

  // Frees everything. What was published stays findable until its memory is reused.
  void release(SequencePages& sequence);

  // What is wrong with the reference counts, given every sequence that holds pages; or nothing.
  std::string audit(const std::vector<const SequencePages*>& sequences) const;

 private:
  int groups() const { return static_cast<int>(windows_.size()); }
  int32_t first_visible_page(int group, int32_t position) const;
  void name_prefixes(SequencePages& sequence, std::span<const int32_t> tokens);
  void release(Page page) { pool_.release(page, cache_.holds(page)); }

  std::vector<int32_t> windows_;
  bool caching_;
  PagePool pool_;
  PrefixCache cache_;
};

}  // namespace mbuild
