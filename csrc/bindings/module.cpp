#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  cola::bind_runtime(module);
  cola::bind_conv(module);
  cola::bind_forecast(module);
  cola::bind_online(module);
  cola::bind_scan(module);
  cola::bind_pooled(module);
  cola::bind_slp(module);
}
