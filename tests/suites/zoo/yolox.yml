# YOLOX counts its steps in a Layer, and keeps a random image size there for some steps.
use_gpu: true
use_npu: false
use_mlu: false
use_xpu: false
log_iter: 10
epoch: 50
snapshot_epoch: 10
use_ema: true
ema_decay_type: exponential
architecture: YOLOX
depth_mult: 0.33
width_mult: 0.125
YOLOX:
  backbone: CSPDarkNet
  neck: YOLOCSPPAN
  head: YOLOXHead
  input_size: [64, 64]
  size_range: [2, 6]
  random_interval: 3
CSPDarkNet: {arch: X, return_idx: [2, 3, 4]}
YOLOXHead: {l1_epoch: 40, assigner: {name: SimOTAAssigner, use_vfl: false}}
LearningRate:
  base_lr: 0.001
  schedulers:
    - !CosineDecay {max_epochs: 50}
    - !LinearWarmup {start_factor: 0.1, steps: 5}
OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.9}
  regularizer: {type: L2, factor: 0.0005}
TrainDataset: {data_fields: [image, gt_bbox, gt_class, is_crowd]}
TrainReader:
  sample_transforms:
    - Decode: {}
    - Mosaic: {prob: 0.5, input_dim: [640, 640], enable_mixup: false}
    - AugmentHSV: {hgain: 5, sgain: 30, vgain: 30}
    - PadResize: {target_size: 640}
    - RandomFlip: {}
  batch_transforms: [Permute: {}]
  shuffle: true
  drop_last: true
  collate_batch: false
  mosaic_epoch: 40
