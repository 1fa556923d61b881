# Three epochs of four steps.
use_gpu: false
use_npu: false
use_mlu: false
use_xpu: false
log_iter: 1
epoch: 3
snapshot_epoch: 1
worker_num: 0
use_ema: true
ema_decay: 0.9
cycle_epoch: 2
metric: VOC
map_type: 11point
num_classes: 1
architecture: YOLOv3
YOLOv3: {backbone: MobileNetV3, neck: PPYOLOTinyFPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}
MobileNetV3: {model_name: small, scale: 0.35, with_extra_blocks: false, extra_block_filters: [], feature_maps: [12]}
PPYOLOTinyFPN: {detection_block_channels: [8]}
YOLOv3Head: {anchors: [[30, 24], [40, 30]], anchor_masks: [[0, 1]], loss: YOLOv3Loss}
YOLOv3Loss: {downsample: [32]}
BBoxPostProcess:
  decode: {name: YOLOBox, conf_thresh: 0.005, downsample_ratio: 32}
  nms: {name: MultiClassNMS, keep_top_k: 5, nms_top_k: 10, score_threshold: 0.005, nms_threshold: 0.5}
LearningRate:
  base_lr: 0.001
  schedulers:
    - !CosineDecay {max_epochs: 3}
    - !LinearWarmup {start_factor: 0.1, steps: 3}
OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.9}
  regularizer: {type: L2, factor: 0.0005}
TrainDataset: {name: VOCDataSet, dataset_dir: ., anno_path: train.txt, label_list: labels.txt, data_fields: [image, gt_bbox, gt_class, difficult]}
EvalDataset: {name: VOCDataSet, dataset_dir: ., anno_path: eval.txt, label_list: labels.txt, data_fields: [image, gt_bbox, gt_class, difficult]}
TestDataset: {name: ImageFolder, dataset_dir: ., anno_path: labels.txt}
TrainReader:
  sample_transforms: [Decode: {}]
  batch_transforms:
    - NormalizeBox: {}
    - PadBox: {num_max_boxes: 2}
    - BboxXYXY2XYWH: {}
    - NormalizeImage: {mean: [0.5, 0.5, 0.5], std: [0.3, 0.3, 0.3], is_scale: true}
    - Permute: {}
    - Gt2YoloTarget: {anchors: [[30, 24], [40, 30]], anchor_masks: [[0, 1]], downsample_ratios: [32]}
  batch_size: 4
  shuffle: true
  drop_last: true
EvalReader:
  sample_transforms: &for_evaluation
    - Decode: {}
    - Resize: {target_size: [64, 64], keep_ratio: false}
    - NormalizeImage: {mean: [0.5, 0.5, 0.5], std: [0.3, 0.3, 0.3], is_scale: true}
    - Permute: {}
  batch_size: 2
TestReader:
  inputs_def: {image_shape: [3, 64, 64]}
  sample_transforms: *for_evaluation
