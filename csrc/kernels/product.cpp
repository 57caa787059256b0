// The one copy of the matrix product's tiles.
#include "common/product.h"

namespace cola::COLA_ISA {

template void product(Left<float>, Matrix<float>, Matrix<float>, Index, Index, Index, Mode, float);
template void product(Left<double>, Matrix<double>, Matrix<double>, Index, Index, Index, Mode, double);

}  // namespace cola::COLA_ISA
