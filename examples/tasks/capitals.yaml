# A tiny task for lm-evaluation-harness. Its path starts from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files: examples/tasks/capitals.jsonl
test_split: train
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: [Paris, Tokyo, Canberra]
doc_to_target: "{{city}}"
metric_list:
  - metric: acc
