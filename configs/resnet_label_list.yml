# ResNet-18 or ResNet-50 on your own images, listed as for PaddleClas: `cats/001.jpg 0` on each line.
# Set Arch.class_num, image_root and cls_label_path.
# docs/config.md describes the Global keys, and docs/training.md the rest.
Global:
  mode: static
  epoch_num: 90
  seed: 2024
  image_shape: [3, 224, 224]
  print_batch_step: 20
  use_visualdl: false

  # Where to start.
  checkpoints:
  auto_resume: true
  pretrained_model:

  # What to save, and what to keep.
  save_model_dir: ./output/resnet_label_list
  save_epoch_step: 10
  save_batch_step:
  save_seconds: 600
  keep_checkpoint_max: 3
  main_indicator: acc
  async_save: true
  check_finite: true

Arch:
  name: ResNet18  # or ResNet50
  class_num: 10

Optimizer:
  momentum: 0.9
  weight_decay: 1e-4
  lr:
    learning_rate: 0.0125
    warmup_epoch: 1
    decay_epochs: [30, 60, 80]

DataLoader:
  Train:
    dataset:
      name: ImageNetDataset
      image_root: ./dataset
      cls_label_path: ./dataset/train_list.txt
    sampler: {batch_size: 32}
    loader: {num_workers: 4}
  Eval:
    dataset:
      name: ImageNetDataset
      image_root: ./dataset
      cls_label_path: ./dataset/val_list.txt
    sampler: {batch_size: 32}
    loader: {num_workers: 4}
