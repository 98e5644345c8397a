// Compiled once for all sources that use torch. Its headers take most of a build's time.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
