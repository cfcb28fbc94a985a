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

  // The free page that is least worth keeping, with one reference. There must be one.
  Page allocate();

  // Adds a reference, reviving the page if it is free.
  void retain(Page page);

  // A page freed with `keep` is reused last. Others are reused first, so that memory which the
  // workload does not need is never touched.
  void release(Page page, bool keep);

  std::vector<Page> free_list() const;

 private:
  struct Link {
    Page previous, next;
  };

  Page anchor() const { return size(); }
  void insert_after(Page previous, Page page);

  std::vector<int32_t> references_;
  std::vector<Link> links_;  // a ring of the free pages, through the anchor
  int32_t free_ = 0;
};

}  // namespace mbuild
