"""Changes to a program. Each is a `base.Pass`, whose declared contract the base class checks.

| Actions or scheme  | Acts on          | Pass                                      | Contract    |
|--------------------|------------------|-------------------------------------------|-------------|
| `migrate_scales`   | The float graph  | `migration.ScaleMigration`                | Equivalent  |
| `REWRITING`        | The float graph  | `rewrites.Rewrites`                       | Exact       |
| `QUANTIZING`, PT2E | The float graph  | `quantization.pt2e.Pt2eQuantization`      | Approximate |
| `int4`             | The float graph  | `quantization.int4_weights.Int4Weights`   | Approximate |
| `fit_weights`, `correct_bias` | Q/DQ  | `quantization.fitted_layers.FittedLayers` | Approximate |
| `ON_MODULE`        | The eager module | `keep_fp32.module_changes.ModuleChanges`  | Exact       |
| `LOWERING`         | The lowering     | None: `Target.lowering` reads the marks   |             |

The capitalized groups are in `results.recipe`. To add an action, name it there, handle it in its
group's pass, and list it in the `remedies` of the targets that take it. To add a scheme, subclass
`quantization.scheme.Quantization` and return it from `Target.quantizer`.
"""
