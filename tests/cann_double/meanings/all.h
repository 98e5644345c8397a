// What a meaning may call beside ATen: the steps that do not fit in a row.
#pragma once

#include "meanings/comparison.h"
#include "meanings/division.h"
#include "meanings/experts.h"
#include "meanings/layers.h"
#include "meanings/losses.h"
#include "meanings/optimizers.h"
#include "meanings/random.h"
#include "meanings/selection.h"
