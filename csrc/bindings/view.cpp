// Reads and makes tensors through DLPack's C exchange table (DLPack 1.3). That costs tens of nanoseconds and needs
// none of torch's headers, so one build serves every torch version.
#include <pybind11/numpy.h>

#include <cstdlib>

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

struct DLManagedTensor {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(DLManagedTensor*);
  std::uint64_t flags;
  DLTensor tensor;
};

struct ExchangeTable {
  std::uint32_t major, minor;
  const ExchangeTable* older;
  void *allocate, *to_managed;
  int (*adopt)(DLManagedTensor* tensor, void** object);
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

Type type_of(int code, int bits) {
  if (code == kFloat && (bits == 32 || bits == 64)) return bits == 32 ? Type::f32 : Type::f64;
  if (code == kBool || (code == kUnsigned && bits == 8)) return Type::u8;
  if (code == kInt) return bits == 8 ? Type::i8 : bits == 16 ? Type::i16 : bits == 32 ? Type::i32 : Type::i64;
  throw py::type_error("expected a tensor of float32, float64, bool, uint8 or signed integers");
}

Array view_numpy(const py::array& source) {
  const char kind = source.dtype().kind();
  const int code = kind == 'f' ? kFloat : kind == 'i' ? kInt : kind == 'u' ? kUnsigned : kind == 'b' ? kBool : -1;
  if (source.ndim() > Array::kMaxRank) throw py::value_error("the array has too many dimensions");
  Array array{true, static_cast<char*>(const_cast<void*>(source.data())), type_of(code, 8 * source.itemsize()),
              int(source.ndim())};
  std::copy_n(source.shape(), array.rank, array.shape);
  std::copy_n(source.strides(), array.rank, array.stride);
  return array;
}

}  // namespace

Array view(py::handle object) {
  if (object.is_none()) return {};
  if (!table) find_table();
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) {
    if (!py::isinstance<py::array>(object)) throw py::type_error("expected a torch.Tensor or a NumPy array");
    return view_numpy(py::reinterpret_borrow<py::array>(object));
  }
  DLTensor tensor;
  if (table->describe(object.ptr(), &tensor) != 0) throw py::error_already_set();
  if (tensor.device_type != kCpuDevice && tensor.device_type != kPinnedDevice) {
    throw py::value_error("expected a tensor on the CPU, where the other tensors of this call are");
  }
  if (tensor.rank > Array::kMaxRank) throw py::value_error("the tensor has too many dimensions");
  Array array{true, static_cast<char*>(tensor.data) + tensor.byte_offset, type_of(tensor.code, tensor.bits),
              tensor.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    array.shape[axis] = tensor.shape[axis];
    array.stride[axis] = tensor.strides[axis] * (tensor.bits / 8);
  }
  return array;
}

bool is_plain(py::handle object) {
  if (!table) find_table();
  static const py::handle is_neg =
      py::handle(reinterpret_cast<PyObject*>(tensor_type)).attr("is_neg").cast<py::object>().release();
  return Py_TYPE(object.ptr()) == tensor_type &&
         py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg.ptr(), object.ptr())).ptr() == Py_False;
}

py::object new_tensor(Array& array, bool swap_first_axes) {
  struct alignas(64) Header : DLManagedTensor {
    std::int64_t shape[Array::kMaxRank], strides[Array::kMaxRank];
  };
  const Index item = item_size(array.type);
  Index bytes = item;
  for (int axis = array.rank - 1; axis >= 0; bytes *= array.shape[axis--]) array.stride[axis] = bytes;
  // malloc is much quicker than aligned_alloc, so the block has room to be aligned by hand.
  void* block = std::malloc(sizeof(Header) + alignof(Header) + bytes);
  if (!block) throw std::bad_alloc();
  Header* header =
      new (reinterpret_cast<void*>((reinterpret_cast<std::uintptr_t>(block) | (alignof(Header) - 1)) + 1)) Header;
  for (int axis = 0; axis < array.rank; ++axis) {
    const int from = swap_first_axes && axis < 2 ? 1 - axis : axis;
    header->shape[axis] = array.shape[from], header->strides[axis] = array.stride[from] / item;
  }
  array.given = true, array.data = reinterpret_cast<char*>(header + 1);
  const DLTensor tensor{array.data,    kCpuDevice,      0, array.rank, kFloat, std::uint8_t(8 * item), 1,
                        header->shape, header->strides, 0};
  static_cast<DLManagedTensor&>(*header) = {1, 0,     block, [](DLManagedTensor* self) { std::free(self->context); },
                                            0, tensor};
  void* object;
  if (table->adopt(header, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

}  // namespace cola
