# Batches of several heights, and lines that are joined at random, as PP-OCRv4 has them.
# The wheel has no models, so the model and the loss are those of ocr_parts.py.
Global:
  use_gpu: true
  epoch_num: 50
  log_smooth_window: 20
  print_batch_step: 10
  save_epoch_step: 10
  max_text_length: 10
  use_space_char: true
Optimizer:
  name: Adam
  lr: {name: Cosine, learning_rate: 0.001, warmup_epoch: 2}
Architecture: {model_type: rec, algorithm: CRNN, Head: {name: CTCHead}}
Loss: {name: CTCLoss}
PostProcess: {name: CTCLabelDecode}
Metric: {name: RecMetric, main_indicator: acc}
Train:
  dataset:
    name: MultiScaleDataSet
    ext_op_transform_idx: 1
    transforms:
      - DecodeImage: {img_mode: BGR, channel_first: false}
      - RecConAug: {prob: 0.5, ext_data_num: 2, image_shape: [48, 320, 3], max_text_length: 10}
      - RecAug:
      - CTCLabelEncode:
      - KeepKeys: {keep_keys: [image, label, length]}
  sampler: {name: MultiScaleSampler, scales: [[320, 32], [320, 48]], first_bs: 64, divided_factor: [8, 16]}
  loader: {shuffle: true, batch_size_per_card: 64, drop_last: true}
Eval:
  dataset: {name: SimpleDataSet, transforms: []}
  loader: {shuffle: false, batch_size_per_card: 64, drop_last: false}
