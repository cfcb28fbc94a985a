#include "page_pool.h"

#include <stdexcept>

namespace mbuild {

PagePool::PagePool(int32_t pages) : references_(pages), links_(pages + size_t{1}) {
  links_[sentinel()] = {sentinel(), sentinel()};
  for (Page page = pages - 1; page >= 0; --page) insert_after(sentinel(), page);
}

Page PagePool::allocate() {
  if (free_ == 0) throw std::logic_error("the page pool is empty");
  const Page page = links_[sentinel()].next;
  retain(page);
  return page;
}

void PagePool::retain(Page page) {
  if (references_[page]++ > 0) return;
  const Link link = links_[page];
  links_[link.previous].next = link.next;
  links_[link.next].previous = link.previous;
  --free_;
}

void PagePool::release(Page page, bool keep) {
  if (--references_[page] == 0) insert_after(keep ? links_[sentinel()].previous : sentinel(), page);
}

void PagePool::insert_after(Page previous, Page page) {
  const Page next = links_[previous].next;
  links_[page] = {previous, next};
  links_[previous].next = links_[next].previous = page;
  ++free_;
}

std::vector<Page> PagePool::free_list() const {
  std::vector<Page> pages;
  for (Page page = links_[sentinel()].next; page != sentinel(); page = links_[page].next) {
    pages.push_back(page);
  }
  return pages;
}

}  // namespace mbuild
