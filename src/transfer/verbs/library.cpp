#include "transfer/verbs/library.h"

#include <dlfcn.h>

namespace shunter::transfer::verbs {
namespace {

Library load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW);
  if (handle == nullptr) throw Error(text("libibverbs cannot be loaded: ", dlerror()));
  const auto find = [handle]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    require(function != nullptr, "libibverbs has no ", name, "; Shunter needs rdma-core 34 or later");
  };
  Library library{};
  find(library.get_device_list, "ibv_get_device_list");
  find(library.free_device_list, "ibv_free_device_list");
  find(library.open_device, "ibv_open_device");
  find(library.close_device, "ibv_close_device");
  find(library.query_device, "ibv_query_device");
  find(library.query_port_attributes, "ibv_query_port");
  find(library.query_gid, "_ibv_query_gid_ex");
  find(library.alloc_pd, "ibv_alloc_pd");
  find(library.dealloc_pd, "ibv_dealloc_pd");
  find(library.reg_mr, "ibv_reg_mr_iova2");  // Plain ibv_reg_mr predates relaxed ordering.
  find(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  find(library.dereg_mr, "ibv_dereg_mr");
  find(library.create_cq, "ibv_create_cq");
  find(library.destroy_cq, "ibv_destroy_cq");
  find(library.create_srq, "ibv_create_srq");
  find(library.destroy_srq, "ibv_destroy_srq");
  find(library.create_qp, "ibv_create_qp");
  find(library.modify_qp, "ibv_modify_qp");
  find(library.destroy_qp, "ibv_destroy_qp");
  find(library.create_ah, "ibv_create_ah");
  find(library.destroy_ah, "ibv_destroy_ah");
  find(library.wc_status_str, "ibv_wc_status_str");
  return library;
}

}  // namespace

const Library& ibv() {
  static const Library library = load();
  return library;
}

}  // namespace shunter::transfer::verbs
