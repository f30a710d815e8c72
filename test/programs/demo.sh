#!/usr/bin/env bash
# Tests of the demo. Usage: demo.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

small=("$program" --rows 4096)

# In thousandths.
accuracy_reaches() {
  [[ $output =~ test\ accuracy\ ([01])\.([0-9]{3}) ]] || fail "no accuracy"
  ((10#${BASH_REMATCH[1]}${BASH_REMATCH[2]} >= $1)) || fail "the accuracy is under $1 in 1000"
  echo "$output"
}

# What stays the same from run to run.
results() { grep -E 'examples|^epoch|^test accuracy' <<<"$output"; }

write_sample() {
  printf '%s\n' '__label__café crème brûlée, très bon' '__label__café thé glacé' \
    '__label__straße große Brücke' '__label__straße über die Straße' >plain.txt
}

test_wordnet() {
  [[ -r ${WNSEARCHDIR:-/usr/share/wordnet}/data.noun ]] || skip "wordnet-base is not installed"
  succeeds "$program"
  prints "WordNet's glosses"
  prints ' 45 labels$'
  accuracy_reaches 750
}

test_banking77() {
  local data=$root/../shared/data/banking77
  [[ -r $data/train.txt ]] || skip "there is no $data"
  succeeds "$program" "$data/train.txt" "$data/test.txt"
  prints '^10003 training examples, 3080 test examples, 77 labels$'
  accuracy_reaches 880
}

test_generates_data_without_wordnet() {
  succeeds env WNSEARCHDIR="$scratch" "$program" --rows 65536
  prints 'uses generated data'
  prints '^epoch 5/5 '
  prints '^[0-9.]+ million lookups a second'
  prints '^kernel: [a-z]'
  accuracy_reaches 600 # guessing gives 50
}

# Each word has a label of its own, which one shared row cannot tell. There are 3 batches, so the
# tables grow with keys in them; and the word that only the test has must not become a key.
test_keys_give_each_word_its_own_row() {
  seq 600 | awk '{ print "__label__" $1 % 7, "w" $1 }' >train.txt
  sed 's/$/ unseen/' train.txt >test.txt
  succeeds "$program" --keys --rows 1 train.txt test.txt
  prints '^hash buckets +0\.143 +2 +0\.0$'
  prints '^keys +1\.000 +1200 +0\.1$'
}

test_keys_train_as_buckets_do_when_none_is_shared() {
  seq 600 | awk '{ print "__label__" $1 % 3, "w" $1 % 5, "v" $1 % 4, "u" int($1 / 590) }' >train.txt
  succeeds "$program" --keys train.txt train.txt
  (($(results | wc -l) == 13)) || fail "it did not print both trainings"
  [[ $(results | sed -n 2,7p) == "$(results | sed -n 8,13p)" ]] || fail "the losses differ"
}

test_the_reference_gives_the_same_results() {
  write_sample
  succeeds "${small[@]}" plain.txt plain.txt
  local expected
  expected=$(results)
  succeeds env ROWGRAD_BACKEND=reference "${small[@]}" plain.txt plain.txt
  prints '^kernel: reference$'
  [[ $(results) == "$expected" ]] || fail "the default gave: $expected"
}

# On every 100th of WordNet's glosses, which is few enough for the emulator.
gpu_gives_the_results_of_the_cpu() {
  local wordnet=${WNSEARCHDIR:-/usr/share/wordnet} part expected
  [[ -r $wordnet/data.noun ]] || skip "wordnet-base is not installed"
  for part in noun verb adj adv; do awk 'NR % 100 == 0' "$wordnet/data.$part" >"data.$part"; done
  export WNSEARCHDIR=$scratch
  succeeds "${small[@]}" --backend cpu
  prints "WordNet's glosses"
  prints '^epoch 5/5 '
  expected=$(results)
  if ! output=$("${small[@]}" --backend "$1" 2>&1); then
    [[ $output != *"'$1' is not available"* ]] || skip "${output##*demo: }"
    fail "it did not train on $1"
  fi
  prints '^kernel: (gpu_generic|hip_tuned)$'
  [[ $(results) == "$expected" ]] || fail "the CPU gave: $expected"
}

test_cuda_gives_the_results_of_the_cpu() {
  gpu_gives_the_results_of_the_cpu cuda
}

test_hip_gives_the_results_of_the_cpu() {
  gpu_gives_the_results_of_the_cpu hip
}

test_reads_files_as_people_save_them() {
  write_sample
  succeeds "${small[@]}" plain.txt plain.txt
  prints '^4 training examples, 4 test examples, 2 labels$'
  accuracy_reaches 1000
  local expected file
  expected=$(results)
  { printf '\xef\xbb\xbf' && cat plain.txt; } >saved-bom.txt
  awk '{ printf "%s\r\n", $0 }' plain.txt >saved-crlf.txt
  tr '\n' '\r' <plain.txt >saved-cr.txt
  tr ' ' '\t' <plain.txt >saved-tabs.txt
  awk '{ print "\n \t\n  " $0 " " }' plain.txt >saved-blanks.txt
  awk '{ label = $1; $1 = ""; print $0, label }' plain.txt >saved-label-last.txt
  printf '%s' "$(<plain.txt)" >saved-unended.txt
  sed 's/ /,/' plain.txt >saved-commas.txt
  sed 's/ /; /' plain.txt >saved-semicolons.txt
  sed -E 's/([^ ]*) (.*)/"\1","\2"/' plain.txt >saved-quoted.txt
  sed -E 's/([^ ]*) (.*)/"\2",\1/' plain.txt >saved-label-in-last-column.txt
  iconv -f UTF-8 -t ISO-8859-1 plain.txt >saved-latin1.txt
  iconv -f UTF-8 -t UTF-16LE saved-bom.txt >saved-utf16le.txt
  iconv -f UTF-8 -t UTF-16BE saved-bom.txt >saved-utf16be.txt
  for file in saved-*.txt; do
    succeeds "${small[@]}" "$file" plain.txt
    [[ $(results) == "$expected" ]] || fail "$file differs from: $expected"
  done
}

test_decomposed_spellings_are_the_same_words_or_it_warns() {
  printf '__label__%s\n' 'a nothing' 'thé café' 'b 한국' 'c ガス' >composed.txt
  printf '__label__%b\n' 'a nothing' 'the\xcc\x81 cafe\xcc\x81' \
    'b \xe1\x84\x92\xe1\x85\xa1\xe1\x86\xab\xe1\x84\x80\xe1\x85\xae\xe1\x86\xa8' \
    'c カ\xe3\x82\x99ス' >decomposed.txt
  succeeds "${small[@]}" composed.txt composed.txt
  local expected
  expected=$(results)
  succeeds "${small[@]}" decomposed.txt composed.txt
  if [[ $(ldd "$program") == *libicuuc* ]]; then
    omits warning
    [[ $(results) == "$expected" ]] || fail "the composed file gave: $expected"
  else
    prints 'warning: decomposed.txt, line 2: without ICU'
  fi
}

test_learns_words_in_any_script_and_case() {
  printf '__label__%s\n' 'a nothing' 'b привет мир' 'c 今日は晴れ' 'd καλημέρα' >train.txt
  printf '__label__%s\n' 'b «ПРИВЕТ!»' 'c 晴れ。' 'd Καλημέρα' >test.txt
  succeeds "${small[@]}" train.txt test.txt
  accuracy_reaches 1000
}

test_several_labels_unseen_labels_and_empty_texts() {
  printf '__label__%s\n' 'a apple' 'b __label__c berry' 'a' >train.txt
  printf '__label__%s\n' 'b __label__c berry' 'z apple' >test.txt
  succeeds "${small[@]}" train.txt test.txt
  prints ' 3 labels$'
  prints 'lacks their label: 1$'
  prints '^test accuracy 0\.500$'
}

test_names_the_line_that_it_cannot_read() {
  write_sample
  printf '__label__a one\r\n\r\ntwo\r\n' >unlabelled.txt
  refuses 'unlabelled.txt, line 3: it has no label' "${small[@]}" unlabelled.txt plain.txt
  refuses 'unlabelled.txt, line 3: it has no label' "${small[@]}" plain.txt unlabelled.txt
  printf '__label__a one\n__label__ two\n' >unnamed.txt
  refuses 'unnamed.txt, line 2: .*no name' "${small[@]}" unnamed.txt plain.txt
  printf '__label__a one\n__label__b,two three\n' >mixed.txt
  refuses "mixed.txt, line 2: it has ',' at its label" "${small[@]}" mixed.txt plain.txt
  printf '__label__a,one\n__label__new york,two\n' >spaced.csv
  refuses "spaced.csv, line 2: it has ' ' at its label" "${small[@]}" spaced.csv plain.txt
  printf '__label__a__label__b one\n' >joined.txt
  refuses 'joined.txt, line 1: __label__ is joined' "${small[@]}" joined.txt plain.txt
  printf '__label__a one\0two\n' >binary
  refuses 'binary, line 1: it is not text' "${small[@]}" binary plain.txt
}

test_bad_files_and_arguments() {
  write_sample
  echo >empty.txt
  printf '__label__a:one\n__label__b:two\n' >colons.txt
  refuses 'empty.txt has no examples' "${small[@]}" plain.txt empty.txt
  refuses 'colons.txt has labels but no words' "${small[@]}" colons.txt plain.txt
  refuses 'cannot read absent.txt' "${small[@]}" absent.txt plain.txt
  refuses 'cannot read \.: ' "${small[@]}" . plain.txt
  refuses 'give two files' "${small[@]}" plain.txt
  refuses "--rows is '0'" "$program" --rows 0
  refuses '--backend needs a name' "$program" --backend
  refuses "unknown back end 'tpu'" "${small[@]}" --backend tpu plain.txt plain.txt
  refuses "unknown option '--fast'" "$program" --fast
}

test_refuses_tables_too_large_for_memory() {
  seq 60000 | awk '{ print "__label__" $1, "word" }' >many.txt
  refuses '60000 labels need [0-9]+ MiB.*try --rows [0-9]+' "$program" --rows 1000000000 many.txt many.txt
  seq 65537 | awk '{ print "__label__" $1, "word" }' >many.txt
  refuses '65537 labels.*at most 65536' "${small[@]}" many.txt many.txt
}

"$2"
