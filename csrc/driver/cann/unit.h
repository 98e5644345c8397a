// Puts the operations of one launch on their streams, in an order that cannot deadlock.
#pragma once

#include "driver/cann/links.h"
#include "driver/cann/receipt.h"

namespace npu::cann {

using Receipts = std::vector<std::shared_ptr<Receipt>>;

// Only if all the operations are connected.
void enqueue_unit(Links& links, std::span<const driver::Launch> unit, const Receipts& receipts,
                  int rank, Turn& turn);
// Blocks, and takes its own turn.
void connect_and_enqueue(Links& links, std::span<const driver::Launch> unit,
                         const Receipts& receipts, int rank);

}  // namespace npu::cann
