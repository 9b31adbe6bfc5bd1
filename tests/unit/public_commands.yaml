# What test_public_commands.py pins.
flags:
  numgap: --version
  compare: --against --arm-core --autocast --backward --baseline --cache --calibration --column --compute-units --data --device
    --feature-dir --json --memory --method --min-snr --no-cache --no-source --out --pte --quantize
    --recipe --recorded --shares --sites --source --steps --strict --target --task --timeout
    --verbose --watch -v model
  fix: --autocast --cache --calibration --column --compute-units --data --device --json --max-growth
    --max-kl --max-metric --method --min-metric --min-snr --min-top1 --no-cache --no-source
    --optimize --out --quantize --source --stay-quantized --steps --strict --target --task --timeout
    --verbose -v model
  repro: --autocast --cache --calibration --column --compute-units --data --device --finding --json
    --method --no-cache --out --quantize --steps --strict --target --timeout --verbose -v model
  delegation: --cache --etdump --graph --json --method --no-cache --no-source --out --quantize
    --rank --require --source --strict --target --time-scale --timeout --top --verbose -v model
  probe: --cache --calibration --column --data --json --method --modules --no-cache --out --pte
    --quantize --steps --strict --target --timeout --verbose -v model
  inspect: --baseline --baseline-etrecord --buffer --by --csv --delegate-time-scale --depth --diff
    --etrecord --json --metadata-parser --method --min-snr --no-source --out --perfetto --source
    --time-scale --top --trust --verbose -v etdump
  log: --json folder
  diff: --json --rtol first second
  report: --json --model-explorer --no-source --out --source --verbose -v folder other
  demo: --json --out --verbose -v
keys:
  compare: format model target quantize verdict=match|precision|fault|inconclusive snr_db faithful simulated
    samples metric findings stages attribution outputs sites unmatched notes cached versions
    probe_snr_db statistics baseline task steps data unchecked prequantized against matched
    nodes_to_exclude gradients
  compare.attribution: method=none|gradient|intervention|alone points unexplained of=output|metric
  compare.baseline: folder snr_db output_worse worse matched added removed notes worse_outputs
    stored_in
  compare.baseline.worse: site module kind ops lines before_snr_db after_snr_db
    reason=fault|overflow|error|new
  compare.baseline.worse_outputs: index before_snr_db after_snr_db
  compare.data: worst examined
  compare.data.worst: sample name snr_db
  compare.findings: site module lines ops stage=exported|quantized|converted|optimized|target
    cause=overflow|underflow|clipping|outliers|unequal_channels|weight_rounding|rounding|conversion|kernel|fusion|layout|state|frozen_branch|ties|weights|gradient|reduction|nonfinite|unknown
    fault share explanation evidence verified replayed_snr_db other repeats direction=forward|backward
  compare.findings.lines: file line
  compare.findings.other: module lines names
  compare.findings.repeats: site module
  compare.gradients: name snr_db cosine norm target_norm max_abs reference_nonfinite
    target_nonfinite vanishes
  compare.matched: layers all_layers tensors
  compare.outputs: snr_db max_abs mse l1 cosine max_ulp reference_nonfinite target_nonfinite custom
    count wrong
  compare.sites: name kind=kernel|weight|activation|state|input|output|export
    stage=exported|quantized|converted|optimized|target module ops lines operators kernel local
    accumulated noise_floor fault share range quantized_nodes direction=forward|backward
  compare.sites.local: snr_db max_abs mse l1 cosine max_ulp reference_nonfinite target_nonfinite
    custom
  compare.sites.operators: name op module function source
  compare.sites.range: format max_abs headroom underflow subnormal
  compare.stages: name=exported|quantized|converted|optimized|target snr_db
    verdict=match|precision|fault|inconclusive
  compare.statistics: site module sample tensor stat reference target
  compare.steps: step snr_db kl_divergence agrees layers
  compare.task: kind=classify|embed|generate predictions top1_agreement kl_divergence
    first_difference cosine worst_cosine
  compare.task.first_difference: step sample reference target
  delegation: format model target coverage delegated left_out time_ms left_out_ms lines operators
    partitions nodes notes
  delegation.lines: source modules nodes time_ms splits reasons
  delegation.lines.reasons: op reason nodes
  delegation.nodes: name op delegated inputs result method module lowered_from lines reason
    cause=operator|dtype|constraint|neighbour|branch|configuration|runtime|unknown partition inside
    instruction time_ms
  delegation.operators: op delegated left_out time_ms
  delegation.partitions: backend method instruction is_open nodes inputs time_ms
  diff: format rtol parting following last_agreeing_step first_inexact explanation notes
    compared_steps compared_rows first second
  diff.first: path simulated first_nan_step unmatched_steps unmatched_series unmatched_rows
  diff.parting: step layer tensor stat rank first second gap
  first_nan.json: kind format reports
  first_nan.json.reports: superseded report
  fix: format model target quantize repaired summary simulated before_verdict=match|precision|fault|inconclusive
    after_verdict=match|precision|fault|inconclusive before_snr_db after_snr_db before_metric after_metric
    before_bytes after_bytes before_latency_ms after_latency_ms samples held_out builds evaluations
    changes trade_offs unresolved files notes versions before_task after_task limit
  fix.before_task: predictions top1_agreement top1_interval kl_divergence kl_interval
  fix.changes: module
    action=migrate_scales|fit_ranges|fit_weights|correct_bias|set_range|quantize_dynamically|widen_weights|widen_activations|keep_float|keep_fp32|break_fusion|make_contiguous|decompose|undelegate|run_eagerly
    ops lines reason tensor=input|other|output percentile
  fix.trade_offs: changes snr_db metric added_bytes built top1_agreement kl_divergence
  fix.unresolved: module lines
    cause=overflow|underflow|clipping|outliers|unequal_channels|weight_rounding|rounding|conversion|kernel|fusion|layout|state|frozen_branch|ties|weights|gradient|reduction|nonfinite|unknown
    explanation
    tried=migrate_scales|fit_ranges|fit_weights|correct_bias|set_range|quantize_dynamically|widen_weights|widen_activations|keep_float|keep_fp32|break_fusion|make_contiguous|decompose|undelegate|run_eagerly
    advice
  inspect: format etdump baseline unit=ms|cycles loading methods comparison notes
  inspect.loading: name calls share delegated time
  inspect.loading.time: p10 p50 p90 p99 mean min max
  inspect.methods: name runs total by_op by_module by_line events changes by_compute_unit
  inspect.methods.changes: by=op|module|line|total name before after clear
  inspect.methods.events: name kind=operator|delegate|inner|other instruction backend ops module
    lines calls time metadata estimated compute_unit
  log: format path first_step last_step logged_steps layers rows nonfinite_rows stats simulated
    other_groups first_nan superseded_nan_steps largest growing events coverage earlier_runs
  log.events: kind=nonfinite|spike|lost_updates|replicas_differ step layer tensor explanation
  log.first_nan: step layer tensor direction=forward|backward|update
    origin=layer|code|input|weight|loss|optimizer
    value=nan|inf|-inf dtype source explanation op rank history
  log.first_nan.history: step layer tensor stat value rank
  log.largest: layer tensor stat first last peak peak_step growth
  probe: format model target quantize samples probes added_bytes fits_runner notes
  repro: format model target verdict=match|precision|fault|inconclusive
    status=reproduced|not_run|not_found|no_fault versions faults number finding reason operators
    needs kept carried tolerance module script issue output tries files notes
  repro.kept: name kind=input|parameter|buffer|state|number values in_file
  repro.tolerance: rtol atol noise basis
  side by side: format model comparisons failures
  side by side.failures: target message stage status
  watch.json: kind format next_step starts first_weights last_weights
  watch.json.first_weights: checksum order rms
  watch.json.starts: step offset simulated versions finds_events dtype coverage
