// What a meaning may call beside ATen.
#pragma once

#include "meanings/evaluate.h"
