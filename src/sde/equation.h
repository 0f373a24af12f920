#pragma once

#include "ode/field.h"

namespace loopfuse::sde {

enum class Noise : uint8_t {
  Diagonal,  // the diffusion is shaped like the state, and each entry has a noise of its own
  Scalar,    // it is (batch, state, 1)
  Additive,  // it is (batch, state, noises), and does not depend on the state
  General,
};

/// dy = drift dt + diffusion dW, for a state of shape (batch, state).
struct Equation {
  /// Gives the drift and the diffusion. If it has a second state, that stands for dW, and it gives
  /// the diffusion's product with that in the place of the diffusion.
  ode::Field field;
  Noise noise = Noise::Diagonal;
  bool is_ito = true;

  [[nodiscard]] bool has_diffusion() const { return field.states == 1; }
};

/// How far one evaluation moves: `dt` times the drift, plus the diffusion's product with `dw`.
/// Either may be empty, which leaves that term out.
struct Push {
  Value dt;
  Value dw;
};

/// What a scheme needs of the system that it solves. Its results have an entry for each state, and
/// may go on with sums over all steps, which never feed back.
class System {
 public:
  System() = default;
  System(const System&) = delete;
  System& operator=(const System&) = delete;
  virtual ~System() = default;

  [[nodiscard]] virtual Values change(Value time, const Values& states, const Push& push) const = 0;
  /// Milstein's term: the diffusion's derivative along itself, weighted by noise.
  [[nodiscard]] virtual Values correction(Value time, const Values& states,
                                          Value weights) const = 0;
};

/// An equation with its parameters.
class BoundEquation : public System {
 public:
  BoundEquation(const Equation& equation, Values parameters)
      : equation_(equation), parameters_(std::move(parameters)) {}

  [[nodiscard]] Value drift(Value time, Value state) const;
  [[nodiscard]] Value diffusion(Value time, Value state) const;
  [[nodiscard]] Value times_noise(Value diffusion, Value dw) const;
  [[nodiscard]] Value noise_term(Value time, Value state, Value dw) const;

  /// The gradient at the state, given one for the diffusion. It can be differentiated again.
  [[nodiscard]] Value diffusion_gradient(Value time, Value state, Value cotangent) const;
  /// The diffusion's derivative along a direction of the state. Likewise.
  [[nodiscard]] Value diffusion_tangent(Value time, Value state, Value direction) const;

  [[nodiscard]] Values change(Value time, const Values& states, const Push& push) const override;
  [[nodiscard]] Values correction(Value time, const Values& states, Value weights) const override;

 private:
  [[nodiscard]] Values evaluate(Value time, Value state, Value dw = {}) const;
  [[nodiscard]] Loop diffusion_function(const Values& arguments) const;

  const Equation& equation_;
  Values parameters_;
};

/// `x` times a 0-d number that may have the dtype of times.
inline Value scaled(Value x, Value number) { return x * cast(number, x.dtype()); }

}  // namespace loopfuse::sde
