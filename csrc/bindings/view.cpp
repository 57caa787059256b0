// Reads and makes tensors through DLPack's C exchange table (DLPack 1.3). That costs tens of nanoseconds and needs
// none of torch's headers, so one build serves every torch version.
#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "bindings/blocks.h"
#include "third_party/dlpack/dlpack.h"

namespace cola {
namespace {

const DLPackExchangeAPI* table = nullptr;
PyTypeObject* tensor_type = nullptr;

void find_table() {
  py::object tensor = py::module_::import("torch").attr("Tensor");
  const auto* found = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<DLPackExchangeAPIHeader>();
  while (found && found->version.major != DLPACK_MAJOR_VERSION) found = found->prev_api;
  if (!found) throw py::import_error("this torch does not offer DLPack 1; install a newer cola-kernels");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.release().ptr());
  table = reinterpret_cast<const DLPackExchangeAPI*>(found);
}

Type type_of(int code, int bits) {
  if (code == kDLFloat && (bits == 32 || bits == 64)) return bits == 32 ? Type::f32 : Type::f64;
  if (code == kDLBool || (code == kDLUInt && bits == 8)) return Type::u8;
  if (code == kDLInt) return bits == 8 ? Type::i8 : bits == 16 ? Type::i16 : bits == 32 ? Type::i32 : Type::i64;
  throw py::type_error("expected a tensor of float32, float64, bool, uint8 or signed integers");
}

Array view_numpy(const py::array& source) {
  const char kind = source.dtype().kind();
  const int code = kind == 'f' ? kDLFloat : kind == 'i' ? kDLInt : kind == 'u' ? kDLUInt : kind == 'b' ? kDLBool : -1;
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
  if (table->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) throw py::error_already_set();
  if (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDAHost) {
    throw py::value_error("expected a tensor on the CPU, where the other tensors of this call are");
  }
  if (tensor.ndim > Array::kMaxRank) throw py::value_error("the tensor has too many dimensions");
  Array array{true, static_cast<char*>(tensor.data) + tensor.byte_offset, type_of(tensor.dtype.code, tensor.dtype.bits),
              tensor.ndim};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    array.shape[axis] = tensor.shape[axis];
    array.stride[axis] = tensor.strides[axis] * (tensor.dtype.bits / 8);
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
  struct alignas(64) Header : DLManagedTensorVersioned {
    std::int64_t shape[Array::kMaxRank], strides[Array::kMaxRank];
  };
  const Index item = item_size(array.type);
  Index bytes = item;
  for (int axis = array.rank - 1; axis >= 0; bytes *= array.shape[axis--]) array.stride[axis] = bytes;
  // malloc is much quicker than aligned_alloc, so the block has room to be aligned by hand.
  void* block = Blocks::take(sizeof(Header) + alignof(Header) + bytes);
  Header* header =
      new (reinterpret_cast<void*>((reinterpret_cast<std::uintptr_t>(block) | (alignof(Header) - 1)) + 1)) Header;
  for (int axis = 0; axis < array.rank; ++axis) {
    const int from = swap_first_axes && axis < 2 ? 1 - axis : axis;
    header->shape[axis] = array.shape[from];
    header->strides[axis] = array.stride[from] / item;
  }
  array.given = true;
  array.data = reinterpret_cast<char*>(header + 1);
  header->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  header->manager_ctx = block;
  header->deleter = [](DLManagedTensorVersioned* self) { Blocks::give_back(self->manager_ctx); };
  header->flags = 0;
  DLTensor& tensor = header->dl_tensor;
  tensor.data = array.data;
  tensor.device = {kDLCPU, 0};
  tensor.ndim = array.rank;
  tensor.dtype = {kDLFloat, std::uint8_t(8 * item), 1};
  tensor.shape = header->shape;
  tensor.strides = header->strides;
  tensor.byte_offset = 0;
  void* object;
  if (table->managed_tensor_to_py_object_no_sync(header, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

}  // namespace cola
