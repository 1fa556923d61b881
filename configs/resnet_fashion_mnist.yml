# The narrow ResNet on Fashion-MNIST, where Debian's dataset-fashion-mnist package puts it.
# docs/config.md describes the Global keys, and docs/training.md the rest.
Global:
  mode: static
  epoch_num: 3
  seed: 2024
  image_shape: [1, 28, 28]
  print_batch_step: 100
  use_visualdl: false

  # Where to start.
  checkpoints:
  auto_resume: true
  pretrained_model:

  # What to save, and what to keep.
  save_model_dir: ./output/resnet_fashion_mnist
  save_epoch_step: 1
  save_batch_step: 500
  keep_checkpoint_max: 3
  main_indicator: acc
  async_save: false
  check_finite: true

Arch:
  name: NarrowResNet
  class_num: 10
  width: 16
  stem_stride: 2
  dropout: 0.1

Optimizer:
  momentum: 0.9
  weight_decay: 5e-4
  lr:
    learning_rate: 0.05
    decay_epochs: [2]

DataLoader:
  Train:
    dataset: {name: FashionMNIST, root: /usr/share/datasets/fashion-mnist}
    sampler: {batch_size: 64}
    loader: {num_workers: 0}
  Eval:
    dataset: {name: FashionMNIST, root: /usr/share/datasets/fashion-mnist}
    sampler: {batch_size: 128}
    loader: {num_workers: 0}
