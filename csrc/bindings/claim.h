// Makes calls from several Python threads on one model take turns, so that none's learning is lost.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "bindings/bindings.h"

namespace cola {

// A call's place in the queue for some models, each known by the address of one of its tensors. Calls that only read
// go side by side. The GIL guards the queue, so all of these need it.
class Claim {
 public:
  Claim(std::vector<std::uintptr_t> models, bool writes) : models_(std::move(models)), writes_(writes) {
    std::sort(models_.begin(), models_.end());
  }
  Claim(const Claim&) = delete;
  ~Claim() { leave(); }

  // Returns once all earlier claims that conflict with this one have left. Raises on Ctrl-C.
  void enter() {
    queue_.push_back(this);
    while (must_wait()) {
      {
        const py::gil_scoped_release unlocked;
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
      if (PyErr_CheckSignals() == 0) continue;
      leave();
      throw py::error_already_set();
    }
  }

  void leave() { queue_.erase(std::remove(queue_.begin(), queue_.end(), this), queue_.end()); }

  // For a forked child, in which the threads that hold claims do not exist.
  static void forget_all() { queue_.clear(); }

 private:
  bool must_wait() const {
    const auto is_mine = [&](std::uintptr_t model) { return std::binary_search(models_.begin(), models_.end(), model); };
    for (const Claim* earlier : queue_) {
      if (earlier == this) break;
      if ((writes_ || earlier->writes_) && std::any_of(earlier->models_.begin(), earlier->models_.end(), is_mine)) return true;
    }
    return false;
  }

  static inline std::vector<const Claim*>& queue_ = *new std::vector<const Claim*>;  // outlives daemon threads
  std::vector<std::uintptr_t> models_;
  bool writes_;
};

inline void bind_claim(py::module_& module) {
  pthread_atfork(nullptr, nullptr, Claim::forget_all);
  const auto make = [](const py::list& addresses, bool writes) {
    std::vector<std::uintptr_t> models;
    for (py::handle address : addresses) models.push_back(address.cast<std::uintptr_t>());
    return new Claim(models, writes);
  };
  py::class_<Claim>(module, "Claim")
      .def(py::init(make))
      .def("__enter__", &Claim::enter)
      .def("__exit__", [](Claim& claim, py::args) { claim.leave(); });
}

}  // namespace cola
