// The allocator of KV cache pages.
#pragma once

#include <cstdint>
#include <vector>

namespace mbuild {

using Page = int32_t;
constexpr Page kNoPage = -1;

// Counts references to pages, and decides which free page is reused next. It holds no KV memory.
class PagePool {
 public:
  explicit PagePool(int32_t pages);

  int32_t size() const { return static_cast<int32_t>(references_.size()); }
  int32_t free_pages() const { return free_; }
  int32_t references(Page page) const { return references_[page]; }

  // Takes the next page of the free list, and gives it one reference. A page must be free.
  Page allocate();

  // Adds a reference, and takes the page off the free list if it was there.
  void retain(Page page);

  // Drops a reference. A page freed with `keep` is reused last. Other pages are reused first, so
  // that memory which the workload does not need is never touched.
  void release(Page page, bool keep);

  std::vector<Page> free_list() const;

 private:
  struct Link {
    Page previous, next;
  };

  Page sentinel() const { return size(); }
  void insert_after(Page previous, Page page);

  std::vector<int32_t> references_;
  std::vector<Link> links_;  // the free list, which is circular and starts at the sentinel
  int32_t free_ = 0;
};

}  // namespace mbuild
