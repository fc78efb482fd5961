# What published checkpoints do not say about themselves. See docs/checkpoints.md.
# Revisions and file names are as reported by people who downloaded the releases.
# lora_alpha is given only where the authors' own evaluation script sets it.
# A family is its layout's usual one unless named. A plain layout brings its own config.json.
releases:
  zen-E/CODI-gpt2:
    layout: codi
    backbone: openai-community/gpt2
    steps: 6
    lora_alpha: 32
    weights: pytorch_model.bin
    revision: fd641b3d3edc59e4f534b55588e906588c9e36bb
  zen-E/CODI-llama3.2-1b-Instruct:
    layout: codi
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 6
    lora_alpha: 32
    weights: pytorch_model.bin
    revision: b2c88ba224b06b12b52ef39b87f794b98a6eb1c8
  internlm/SIM_COT-GPT2-CODI:
    layout: codi
    backbone: openai-community/gpt2
    steps: 6
    lora_alpha: 32
    weights: model-00001-of-00001.safetensors
    revision: 8685b42870510ba33f7caae30f7a24a2020d2e50
  internlm/SIM_COT-LLaMA3-CODI-1B:
    layout: codi
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 6
    lora_alpha: 32
    weights: model.safetensors
    revision: 6e16fe4215025a9c48bc90d214c57349f247b017
  internlm/SIM_COT-LLaMA3-CODI-3B:
    layout: codi
    backbone: meta-llama/Llama-3.2-3B-Instruct
    steps: 6
    lora_alpha: 32
    weights: model-00001-of-00003.safetensors
    revision: a2db0e50d53bdbf5f42d508899ab62c7ced5dbe7
  internlm/SIM_COT-LLaMA3-CODI-8B:
    layout: codi
    backbone: meta-llama/Llama-3.1-8B-Instruct
    steps: 6
    lora_alpha: 32
    half: float16  # its 16-bit type; bfloat16 is reported to halve its accuracy
    weights: model-00001-of-00007.safetensors
    revision: de14926b5164b3ecdfbd7d383f235a4d5b983d7d
  internlm/SIM_COT-GPT2-Coconut:
    layout: coconut
    backbone: openai-community/gpt2
    steps: 10
    weights: checkpoint_28
    revision: 676c8a8aeb4afcef3a4fb98da9d539588d969340
  connordilgren/gpt2-gsm8k-coconut:
    layout: coconut
    backbone: openai-community/gpt2
    steps: 6
    weights: checkpoint_33
  connordilgren/gpt2-prosqa-coconut:
    layout: coconut
    backbone: openai-community/gpt2
    steps: 6
    weights: checkpoint_40
  connordilgren/gpt2-prontoqa-multimode-coconut:
    layout: coconut
    backbone: openai-community/gpt2
    steps: 6
    weights: checkpoint_37
    revision: 4ec759a9f9b8a8e7e1a8d1e3e2d43eef969ac83f
  bcywinski/codi_llama1b-answer_only:
    layout: codi
    family: cywinski-answer-only
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 6
  cds-jb/codi_qwen3-8b-answer_only:
    layout: codi
    family: cywinski-answer-only
    backbone: Qwen/Qwen3-8B
    steps: 6
    assumed: The text around the latents is taken to be cywinski-answer-only's, from the model's name.
  ModalityDance/latent-tts-coconut:
    layout: plain
    family: coconut
    backbone: openai-community/gpt2
    steps: 6
  ModalityDance/latent-tts-codi:
    layout: plain
    family: tts-codi
    backbone: openai-community/gpt2
    steps: 6
  ModalityDance/latent-tts-colar:
    layout: plain
    family: tts-colar
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 64
  AlbertTan/CoLaR:
    layout: colar
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 64
    weights: logs/colar/qsa-gsm/colar-final/checkpoints/colar_best.ckpt
  DJCheng/LLaMA3.2-1B-Instruct-Latent-SFT-Top10:
    layout: plain
    family: latent-sft
    backbone: meta-llama/Llama-3.2-1B-Instruct
    steps: 128
    assumed: 'Candidates are scored as \boxed{19} straight after </think>; compare a decoded reply.'
  bmarti44/coconut-curriculum-checkpoints: &curriculum
    layout: coconut
    backbone: openai-community/gpt2
    steps: 6
    weights: pause-curriculum/checkpoint_best
  bmarti44/coconut-curriculum-checkpoints/pause-multipass:
    <<: *curriculum
    weights: pause-multipass/checkpoint_best
  bmarti44/coconut-curriculum-checkpoints/coconut:
    <<: *curriculum
    weights: coconut/checkpoint_best

# Meta's repositories are gated, so their configurations are kept here, and the tokenizer that the
# three models share comes from the first repository in `tokenizers` that has one.
backbones:
  openai-community/gpt2:
    end: 50256
    tokenizers: [openai-community/gpt2]
    config:
      model_type: gpt2
      vocab_size: 50257
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      max_position_embeddings: 1024
      activation_function: gelu_new
      layer_norm_epsilon: 1.0e-5
  meta-llama/Llama-3.2-1B-Instruct:
    bos: 128000
    end: 128009
    tokenizers: [internlm/SIM_COT-LLaMA3-CODI-1B, meta-llama/Llama-3.2-1B-Instruct]
    config: &llama
      model_type: llama
      vocab_size: 128256
      hidden_size: 2048
      intermediate_size: 8192
      num_hidden_layers: 16
      num_attention_heads: 32
      num_key_value_heads: 8
      max_position_embeddings: 131072
      rms_norm_eps: 1.0e-5
      tie_word_embeddings: true
      rope_parameters: &rope
        rope_type: llama3
        rope_theta: 500000.0
        factor: 32.0
        low_freq_factor: 1.0
        high_freq_factor: 4.0
        original_max_position_embeddings: 8192
  meta-llama/Llama-3.2-3B-Instruct:
    bos: 128000
    end: 128009
    tokenizers: [internlm/SIM_COT-LLaMA3-CODI-1B, meta-llama/Llama-3.2-3B-Instruct]
    config:
      <<: *llama
      hidden_size: 3072
      num_hidden_layers: 28
      num_attention_heads: 24
  meta-llama/Llama-3.1-8B-Instruct:
    bos: 128000
    end: 128009
    tokenizers: [internlm/SIM_COT-LLaMA3-CODI-1B, meta-llama/Llama-3.1-8B-Instruct]
    config:
      <<: *llama
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      tie_word_embeddings: false
      rope_parameters:
        <<: *rope
        factor: 8.0
