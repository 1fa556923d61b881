# The configs that sweep_zoos.py checks: a small member of each family, by its path in the suite's
# folder of configs. Beside a path there can be:
#   divisor    What the images' sides are divided by, if the suite's usual divisor does not do.
#   workers    The number of the loader's workers. The default is 0.
#   changes    Values to set after the shrinking, by dotted path. `*.key` is that key at any depth.
#   arguments  More arguments for the trainer.

PaddleOCR:
  det/PP-OCRv5/PP-OCRv5_mobile_det.yml: {workers: 2}
  rec/PP-OCRv5/PP-OCRv5_mobile_rec.yml: {workers: 2, changes: {'*.nrtr_dim': 64}}
  det/PP-OCRv4/PP-OCRv4_mobile_det.yml:
  rec/PP-OCRv4/PP-OCRv4_mobile_rec.yml: {changes: {'*.nrtr_dim': 64}}
  table/SLANet.yml:
  cls/cls_mv3.yml:
  det/det_mv3_db.yml:
  det/det_mv3_east.yml: {divisor: 4}
  det/det_mv3_pse.yml:
  det/det_repsvtr_db.yml:
  det/ch_PP-OCRv2/ch_PP-OCRv2_det_dml.yml:
  rec/rec_mv3_none_bilstm_ctc.yml:
  rec/rec_mv3_tps_bilstm_att.yml:
  rec/rec_svtrnet_ch.yml:
    {divisor: 1, changes: {'*.depth': [1, 1, 1], '*.mixer': [Local, Local, Global]}}
  rec/rec_mtb_nrtr.yml: {changes: {'*.num_encoder_layers': 1, Architecture.Head.num_decoder_layers: 1}}
  rec/rec_vitstr_none_ce.yml: {divisor: 1, changes: {Architecture.Backbone.depth: 2}}
  rec/PP-OCRv3/PP-OCRv3_mobile_rec.yml: {changes: {'*.enc_dim': 32}}
  rec/ch_PP-OCRv2/ch_PP-OCRv2_rec_distillation.yml:
  rec/SVTRv2/ch_RepSVTR_rec.yml: {changes: {'*.nrtr_dim': 64}}
  table/table_mv3.yml: {divisor: 1}

PaddleClas:
  ImageNet/PPHGNetV2/PPHGNetV2_B0.yaml: {workers: 2}
  ImageNet/MobileViT/MobileViT_XXS.yaml:
  ImageNet/Distillation/PPLCNet_x2_5_dml.yaml:
    changes: {Arch.models.0.Teacher.name: PPLCNet_x0_25, Arch.models.1.Student.name: PPLCNet_x0_25}
  GeneralRecognitionV2/GeneralRecognitionV2_PPLCNetV2_base.yaml:
    changes: {'*.batch_size': 4, '*.sample_per_id': 2, '*.id_list': [0, 1, 2, 3]}
  ImageNet/PPHGNet/PPHGNet_tiny.yaml:
  ImageNet/PPLCNet/PPLCNet_x0_25.yaml:
  ImageNet/PPLCNetV2/PPLCNetV2_small.yaml:
  ImageNet/MobileNetV1/MobileNetV1_x0_25.yaml:
  ImageNet/MobileNetV2/MobileNetV2_x0_25.yaml:
  ImageNet/MobileNetV3/MobileNetV3_small_x0_35.yaml:
  ImageNet/MobileNetV4/MobileNetV4_conv_small.yaml:
  ImageNet/MobileViTV2/MobileViTV2_x0_5.yaml:
  ImageNet/MobileViTV3/MobileViTV3_XXS.yaml:
  ImageNet/MobileNeXt/MobileNeXt_x1_0.yaml:
  ImageNet/ShuffleNet/ShuffleNetV2_x0_25.yaml:
  ImageNet/SqueezeNet/SqueezeNet1_1.yaml:
  ImageNet/ESNet/ESNet_x0_25.yaml:
  ImageNet/GhostNet/GhostNet_x0_5.yaml:
  ImageNet/MicroNet/MicroNet_M0.yaml:
  ImageNet/EfficientNet/EfficientNetB0.yaml:
  ImageNet/TinyNet/TinyNet_E.yaml:
  ImageNet/FasterNet/FasterNet_T0.yaml:
  ImageNet/StarNet/StarNet_S1.yaml:
  ImageNet/DLA/DLA46_c.yaml:
  multi_scale/MobileNetV1_multi_scale.yaml: {changes: {Arch.name: MobileNetV1_x0_25}}
  metric_learning/xbm_resnet50.yaml:
    changes:
      Arch.Backbone.name: ResNet18
      Arch.Neck.embedding_size: 512
      Arch.Neck.class_num: 128
      Global.iter_per_epoch: 3
      '*.max_iters': 3
      '*.batch_size': 4
      '*.num_instances': 2
      '*.start_iter': 0
      '*.xbm_size': 12
  reid/strong_baseline/softmax_triplet_with_center.yaml:
    changes:
      Arch.Backbone.name: ResNet18
      '*.num_features': 512
      '*.embedding_size': 512
      '*.feat_dim': 512
      '*.batch_size': 4
      '*.num_instances': 2

PaddleDetection:
  picodet/picodet_xs_320_coco_lcnet.yml: {divisor: 1.4}
  ppyoloe/ppyoloe_plus_crn_s_80e_coco.yml: {divisor: 3.5, workers: 2, changes: {width_mult: 0.25}}
  yolox/yolox_nano_300e_coco.yml: {changes: {YOLOX.size_range: [2, 5], YOLOX.input_size: [64, 64]}}
  rtdetr/rtdetr_r18vd_6x_coco.yml:
    changes: &small_detr {'*.num_queries': 20, '*.num_denoising': 8}
  mask_rcnn/mask_rcnn_r50_fpn_1x_coco.yml:
    changes: &small_rcnn
      ResNet.depth: 18
      FPN.out_channel: 32
      '*.batch_size_per_im': 16
      '*.out_channel': 32
  rtdetrv2/rtdetrv2_r18vd_120e_coco.yml: {changes: *small_detr}
  ppyolo/ppyolo_tiny_650e_coco.yml: {divisor: 3}
  ppyolo/ppyolo_mbv3_small_coco.yml: {divisor: 3}
  yolov3/yolov3_mobilenet_v3_large_270e_coco.yml: {changes: {MobileNetV3.scale: 0.5}}
  ssd/ssdlite_mobilenet_v3_small_320_coco.yml: {divisor: 2.5}
  face_detection/blazeface_1000e.yml:
  centernet/centernet_mbv3_small_140e_coco.yml: {changes: {num_classes: 80}}
  ttfnet/pafnet_lite_mobilenet_v3_20x_coco.yml:
  gfl/gfl_r18vd_1x_coco.yml:
  fcos/fcos_r50_fpn_1x_coco.yml: {changes: {ResNet.depth: 18}}
  retinanet/retinanet_r50_fpn_1x_coco.yml:
    changes:
      ResNet.depth: 18
      '*.out_channel': 32
      '*.feat_in': 32
      '*.feat_out': 32
  faster_rcnn/faster_rcnn_r50_fpn_1x_coco.yml: {changes: *small_rcnn}
  cascade_rcnn/cascade_rcnn_r50_fpn_1x_coco.yml: {changes: *small_rcnn}
  ppyoloe_seg/ppyoloe_seg_s_80e_coco.yml: {divisor: 3.5, changes: {width_mult: 0.25}}
  detr/detr_r50_1x_coco.yml:
    changes: {ResNet.depth: 18, '*.min_size': 32, '*.num_encoder_layers': 1, '*.num_decoder_layers': 2}

PaddleSeg:
  pp_liteseg/pp_liteseg_stdc1_cityscapes_1024x512_scale0.5_160k.yml: {workers: 2, arguments: [--use_ema]}
  segformer/segformer_b0_cityscapes_1024x512_160k.yml:
  bisenet/bisenet_cityscapes_1024x1024_160k.yml:
  fastscnn/fastscnn_cityscapes_1024x1024_160k.yml:
  topformer/topformer_tiny_ade20k_512x512_160k.yml:
  pp_mobileseg/pp_mobileseg_tiny_ade20k_512x512_80k.yml:
  mobileseg/mobileseg_mobilenetv2_cityscapes_1024x512_80k.yml:
  lraspp/lraspp_mobilenetv3_cityscapes_1024x512_80k_os32.yml:
  enet/enet_cityscapes_1024x512_80k.yml:
  espnet/espnet_cityscapes_1024x512_120k.yml: {changes: {'*.num_classes': 19}}
  hardnet/hardnet_cityscapes_1024x1024_160k.yml: {changes: {'*.min_K': 512}}
  lpsnet/lpsnet_s_cityscapes_1536x1024_200k.yml:
  pidnet/pidnet_small_cityscapes_1024x1024_120k.yml:
  rtformer/rtformer_slim_ade20k_512x512_160k.yml:
  seaformer/seaformer_small_ade20k_512x512_160k.yml:
  segnext/segnext_mscan_t_cityscapes_1024x1024_160k.yml:
  stdcseg/stdc1_seg_cityscapes_1024x512_80k.yml:
  pp_humanseg_lite/pp_humanseg_lite_mini_supervisely.yml:
  u2net/u2netp_cityscapes_1024x512_160k.yml:
  deeplabv3p/deeplabv3p_resnet50_os8_cityscapes_1024x512_80k.yml:
    changes: {model.backbone.type: ResNet18_vd}
  emanet/emanet_resnet50_os8_cityscapes_1024x512_80k.yml:
