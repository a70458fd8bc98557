task: zsvqa_paired_unseen_validation
dataset_path: parquet
dataset_kwargs:
  data_files:
    validation: ../paired_unseen/validation.parquet
test_split: validation
output_type: generate_until
doc_to_visual: !function 'utils.doc_to_visual'
doc_to_text: !function 'utils.doc_to_text'
process_results: !function 'utils.process_results'
doc_to_target: answer
generation_kwargs:
  max_new_tokens: 16
  temperature: 0
  do_sample: false
lmms_eval_specific_kwargs:
  default:
    pre_prompt: ''
    post_prompt: '

      Answer the question using a single word or phrase.'
metric_list:
- metric: accuracy
  aggregation: !function 'utils.accuracy'
  higher_is_better: true
- metric: arithmetic_mpt
  aggregation: !function 'utils.arithmetic_mpt'
  higher_is_better: true
- metric: geometric_mpt
  aggregation: !function 'utils.geometric_mpt'
  higher_is_better: true
- metric: harmonic_mpt
  aggregation: !function 'utils.harmonic_mpt'
  higher_is_better: true
- metric: normalized_arithmetic_mpt
  aggregation: !function 'utils.normalized_arithmetic_mpt'
  higher_is_better: true
- metric: normalized_geometric_mpt
  aggregation: !function 'utils.normalized_geometric_mpt'
  higher_is_better: true
- metric: normalized_harmonic_mpt
  aggregation: !function 'utils.normalized_harmonic_mpt'
  higher_is_better: true
- metric: accuracy[color]
  aggregation: mean
  higher_is_better: true
- metric: accuracy[counting]
  aggregation: mean
  higher_is_better: true
metadata:
  version: 1
