# Apply this recipe with numgap.apply_recipe, or with numgap compare --recipe.
format: 1
target: xnnpack
parameters: 35
changes:
- module: ''
  action: decompose
  ops: [addmm]
  reason: XNNPACK FullyConnected ignores addmm's alpha=0.5.
