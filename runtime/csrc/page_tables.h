// The page tables of sequences (vLLM's block tables), with sliding windows and prefix caching.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "page_pool.h"
#include "prefix_cache.h"

namespace mbuild {

// One sequence's pages in one KV cache group. The pages before `first` have left the window.
struct PageTable {
  int32_t first = 0;
  std::vector<Page> pages;

  int32_t end() const { return first + static_cast<int32_t>(pages.size()); }
};

// Sequences share cached pages only if they have the same salt, or none.
using CacheSalt = std::array<int32_t, 8>;

struct SequencePages {
  std::optional<CacheSalt> salt;
  std::vector<PageTable> groups;
  std::vector<Prefix> prefixes;  // one for each whole page of known tokens
  int32_t published = 0;         // how many pages have been offered to the prefix cache
};

// Returns the peak number of pages for a sequence of `tokens`. A window of 0 is full attention.
int64_t pages_needed(std::span<const int32_t> windows, int64_t tokens);

// Gives sequences their pages, in every KV cache group, from one pool with a prefix cache.
class PageTables {
 public:
  PageTables(int32_t pages, std::vector<int32_t> windows, bool prefix_cache);

  struct Hit {
    int32_t tokens;
    int64_t shared_pages;  // pages that other sequences hold, which cost no free page
  };

  const PagePool& pool() const { return pool_; }
  int64_t needed(int64_t tokens) const { return pages_needed(windows_, tokens); }

  // Returns how many more pages the sequence needs to reach `length`.
  int64_t missing(const SequencePages& sequence, int32_t length) const;

  // Finds the longest cached prefix of `tokens` that leaves at least one token to compute.
  Hit look_up(SequencePages& sequence, std::span<const int32_t> tokens);

  // Gives a sequence the cached pages that `look_up` has just found. It must have no pages yet.
  void attach(SequencePages& sequence, const Hit& hit);

  // Returns the length that the sequence could reach if it took every free page.
  int64_t reachable(const SequencePages& sequence) const;

  void grow(SequencePages& sequence, int32_t length);

  // Records that the tokens in `computed` are final, and publishes their full pages to the prefix
  // cache. Frees the pages behind a window, and those past `length`, which held rejected draft
  // tokens.
  void advance(SequencePages& sequence, std::span<const int32_t> computed, int32_t length);

  // Frees the sequence's pages. Published ones stay in the prefix cache until they are reused.
  void release(SequencePages& sequence);

  // Checks the reference counts against `sequences`, which must be all that hold pages.
  // Returns the first violation, or an empty string.
  std::string audit(const std::vector<const SequencePages*>& sequences) const;

 private:
  int groups() const { return static_cast<int>(windows_.size()); }
  int32_t first_visible_page(int group, int32_t position) const;
  void extend_prefixes(SequencePages& sequence, std::span<const int32_t> tokens);
  void release(Page page) { pool_.release(page, cache_.holds(page)); }

  std::vector<int32_t> windows_;
  bool caching_;
  PagePool pool_;
  PrefixCache cache_;
};

}  // namespace mbuild
