// Reads a tensor's address, shape and strides through DLPack's C exchange table (DLPack 1.3). That costs tens of
// nanoseconds and needs none of torch's headers, so one build serves every torch version.
#include "bindings/bindings.h"

namespace cola {
namespace {

struct DLTensor {
  void* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct ExchangeTable {
  std::uint32_t major, minor;
  const ExchangeTable* older;
  void *allocate, *to_managed, *from_managed;
  int (*describe)(void* object, DLTensor* tensor);
};

enum Code { kInt = 0, kUnsigned = 1, kFloat = 2, kBool = 6 };
constexpr int kCpuDevice = 1, kPinnedDevice = 3;

const ExchangeTable* table = nullptr;
PyTypeObject* tensor_type = nullptr;

void find_table() {
  py::object tensor = py::module_::import("torch").attr("Tensor");
  const ExchangeTable* found = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<ExchangeTable>();
  while (found && found->major != 1) found = found->older;
  if (!found) throw py::import_error("this torch does not offer DLPack 1; install a newer cola-kernels");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.release().ptr());
  table = found;
}

Type type_of(const DLTensor& tensor) {
  const int bits = tensor.bits;
  if (tensor.code == kFloat && bits >= 32) return bits == 32 ? Type::f32 : Type::f64;
  if (tensor.code == kBool || (tensor.code == kUnsigned && bits == 8)) return Type::u8;
  if (tensor.code == kInt) return bits == 8 ? Type::i8 : bits == 16 ? Type::i16 : bits == 32 ? Type::i32 : Type::i64;
  throw py::type_error("expected a tensor of float32, float64, bool, uint8 or signed integers");
}

}  // namespace

Array view(py::handle object) {
  if (object.is_none()) return {};
  if (!table) find_table();
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) throw py::type_error("expected a torch.Tensor");
  DLTensor tensor;
  if (table->describe(object.ptr(), &tensor) != 0) throw py::error_already_set();
  if (tensor.device_type != kCpuDevice && tensor.device_type != kPinnedDevice) {
    throw py::value_error("expected a tensor on the CPU, where the other tensors of this call are");
  }
  if (tensor.rank > Array::kMaxRank) throw py::value_error("the tensor has too many dimensions");
  Array array{true, static_cast<char*>(tensor.data) + tensor.byte_offset, type_of(tensor), tensor.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    array.shape[axis] = tensor.shape[axis];
    array.stride[axis] = tensor.strides[axis] * (tensor.bits / 8);
  }
  return array;
}

}  // namespace cola
