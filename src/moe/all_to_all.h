#pragma once

#include "moe/dispatcher.h"

namespace samestep {

// Sends a copy of a token for each expert that it chose, and weighs the outputs when they return.
class AllToAll final : public Dispatcher {
 public:
  using Dispatcher::Dispatcher;

  Tensor run(const RoutedTokens& layer) override;

 private:
  struct Plan;

  std::shared_ptr<const Plan> make_plan(const Tensor& ids);
  Tensor send(const Tensor& rows, const Counts& sent, const Counts& received);
  Tensor dispatch(const std::shared_ptr<const Plan>& plan, const RoutedTokens& layer);
  Tensor combine(const std::shared_ptr<const Plan>& plan, const RoutedTokens& layer,
                 const Tensor& outputs);
  Tensor sum(const Plan& plan, const Tensor& rows, const Tensor& weights) const;
};

}  // namespace samestep
