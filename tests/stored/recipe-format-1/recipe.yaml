# Apply this recipe with numgap.apply_recipe, or with numgap compare --recipe.
format: 1
target: xnnpack
quantize: int8
parameters: 144
hold_out: 4
changes:
- module: ''
  action: break_fusion
  ops: [add 2/2]
- module: first
  action: set_range
  ops: [linear]
  tensor: input
  percentile: 99.9
  reason: This tensor's rounding made 38% of the error (simulated).
- module: second
  action: quantize_dynamically
  ops: [linear]
