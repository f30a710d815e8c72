#include "wrong_kernels.hpp"
