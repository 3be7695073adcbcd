<?xml version="1.0" encoding="utf-8"?>
<testsuites name="eaglekit run" tests="1" failures="0" errors="0">
  <testsuite name="/tmp/frozen/eagle3" tests="1" failures="0" errors="0">
    <properties>
      <property name="acceptance_length" value="1.6981132075471699" />
      <property name="settings.k" value="3" />
      <property name="settings.tree" value="None" />
      <property name="settings.sample_drafts" value="False" />
      <property name="settings.max_new_tokens" value="16" />
      <property name="settings.temperature" value="0.0" />
      <property name="settings.top_p" value="1.0" />
      <property name="settings.top_k" value="0" />
      <property name="settings.seed" value="0" />
      <property name="settings.dtype" value="float32" />
      <property name="settings.system" value="None" />
      <property name="settings.template_options" value="{}" />
      <property name="settings.all_turns" value="False" />
      <property name="settings.hf_overrides" value="{}" />
      <property name="settings.prompt_count" value="6" />
      <property name="settings.device" value="cpu" />
      <property name="settings.engine" value="None" />
      <property name="settings.mode" value="replay" />
      <property name="settings.prompts" value="prompts.jsonl" />
      <property name="settings.max_k" value="5" />
      <property name="settings.overrides" value="{}" />
      <property name="fingerprints.target" value="cc181b21c4294d9c5155118c561467a1" />
      <property name="fingerprints.tokenizer" value="cca6cbfbd64fb105a0c819aedfc0640f" />
      <property name="fingerprints.prompts" value="fc81e12a15bef4d273dc2e780d3681e7" />
      <property name="fingerprints.drafter" value="52e4abf16b8c9abe0795fdea5da53d0f" />
      <property name="versions.eaglekit" value="0.1.0" />
      <property name="versions.python" value="3.11.7" />
      <property name="versions.torch" value="2.13.0+cpu" />
      <property name="versions.transformers" value="5.27.1" />
    </properties>
    <testcase classname="/tmp/frozen/eagle3" name="run" />
    <system-out />
  </testsuite>
</testsuites>
