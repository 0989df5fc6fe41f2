/* `gradwire completion`: the shell's script only passes its line to this command, which completes
 * it from the commands' own tables of flags. */
#include <stdio.h>
#include <string.h>

#include "cli/client/status_list.h"
#include "common/base/clock.h"
#include "common/base/numbers.h"
#include "common/settings/keys.h"
#include "common/wire/protocol.h"

#define NAMES_MS 1000
#define PATHS ":paths" /* the shell completes paths itself */

static const char script[] = "# Load this with: source <(gradwire completion bash)\n"
                             "_gradwire() {\n"
                             "  mapfile -t COMPREPLY < <(\"${1/#\\~/$HOME}\" completion bash \\\n"
                             "    \"--line=${COMP_LINE:0:COMP_POINT}\" 2>/dev/null)\n"
                             "  if [[ ${COMPREPLY[0]-} == " PATHS " ]]; then\n"
                             "    COMPREPLY=()\n"
                             "    compopt -o default\n"
                             "  elif [[ ${COMPREPLY[0]-} == *= ]]; then\n"
                             "    compopt -o nospace\n"
                             "  fi\n"
                             "}\n"
                             "complete -F _gradwire gradwire\n";

typedef struct line {
    char text[4096];
    char *words[256]; /* after the program's name, and before `typed` */
    int count;
    const char *typed;

    /* The result of reading the words with the command's flags. */
    const char *wanted; /* the placeholder or operand that `typed` stands for */
    char *channel_words[256];
    int channel_count;
} line;

static void split(line *l, const char *text) {
    gw_format(l->text, sizeof l->text, "%s", text);
    char *last = strrchr(l->text, ' '), *rest;
    l->typed = last ? last + 1 : "";
    if (last)
        *last = '\0';
    strtok_r(l->text, " ", &rest);
    for (char *word; l->count < (int)GW_COUNT(l->words) && (word = strtok_r(NULL, " ", &rest));)
        l->words[l->count++] = word;
}

static void offer(const char *typed, const char *candidate, int length, const char *ending) {
    if (strncmp(candidate, typed, strlen(typed)) == 0)
        printf("%.*s%s\n", length, candidate, ending);
}

static void offer_word(const char *typed, const char *word) {
    offer(typed, word, (int)strlen(word), "");
}

static void offer_commands(const line *l) {
    for (const gw_command *const *command = gw_commands; *command; command++) {
        const char *name = (*command)->name;
        size_t length = strcspn(name, " ");
        bool is_repeated = command > gw_commands && !strncmp(name, command[-1]->name, length + 1);
        if (l->count == 0 && !is_repeated)
            offer(l->typed, name, (int)length, "");
        else if (l->count == 1 && name[length] && strlen(l->words[0]) == length &&
                 strncmp(name, l->words[0], length) == 0)
            offer_word(l->typed, name + length + 1);
    }
    if (l->count == 0 && l->typed[0] == '-') {
        offer_word(l->typed, "--help");
        offer_word(l->typed, "--version");
    }
}

/* Bash completes only what follows the last '='. */
static void offer_settings(const char *typed) {
    const char *equals = strchr(typed, '=');
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
        size_t length = strlen(key->name);
        if (!equals)
            offer(typed, key->name, (int)length, "=");
        else if (typed + length == equals && strncmp(typed, key->name, length) == 0)
            for (size_t i = 0; key->choices && key->choices[i]; i++)
                offer_word(equals + 1, key->choices[i]);
    }
}

static gw_status check_time(void *deadline_ms, gw_error *error) {
    return gw_now_ms() < *(int64_t *)deadline_ms ? GW_OK : gw_fail(error, GW_FAILED, "too slow");
}

/* What is offered lands on the user's command line, so it must be a name and nothing else. */
static void offer_names(line *l, const gw_command *command, bool of_jobs) {
    gw_invocation asking = {command, l->channel_count, .arguments = l->channel_words};
    int64_t deadline_ms = gw_now_ms() + NAMES_MS;
    gw_channel channel = GW_CHANNEL_INIT(&asking);
    channel.timeout_ms = 0;
    channel.check = (gw_call_check){check_time, &deadline_ms};
    gw_status_list list = {0};
    gw_error ignored;
    gw_status status = gw_flags_parse(&asking, &(gw_flag){0}, &ignored);
    if (status == GW_OK && of_jobs)
        gw_list_jobs(&channel, &list, &ignored);
    else if (status == GW_OK)
        gw_list_nodes(&channel, "", &list, &ignored);
    gw_credentials_release(asking.node.security.tls);
    for (size_t i = 0; i < list.count; i++) {
        const char *name = of_jobs ? ((Gw__JobStatus *)list.items[i])->name
                                   : ((Gw__NodeStatus *)list.items[i])->name;
        if (gw_name_check(name, &ignored) == GW_OK)
            offer_word(l->typed, name);
    }
    gw_status_list_clear(&list);
}

static const gw_flag *find_option(const gw_flag *flags, const char *word) {
    size_t length = strcspn(word, "=");
    for (; flags->name; flags++)
        if (word[0] == '-' && strncmp(flags->name, word, length) == 0 && !flags->name[length])
            return flags;
    return NULL;
}

static const char *find_operand(const gw_flag *flags, int index) {
    for (; flags->name; flags++)
        if (flags->name[0] != '-' && index-- == 0)
            return flags->name;
    return NULL;
}

static bool tells_of_coordinator(const gw_flag *flag) {
    return !strcmp(flag->name, "--coordinator") || !strcmp(flag->name, "--tls") ||
           !strcmp(flag->name, "--insecure") || !strcmp(flag->name, "--allow");
}

/* Offers the options itself. For any other word, it notes in the line what kind is wanted. */
static void read_flags(void *context, const gw_flag *flags) {
    line *l = context;
    const gw_flag *open = NULL; /* the flag whose value comes next */
    int operands = 0;
    for (int at = 0; at < l->count; at++) {
        const gw_flag *flag = open ? open : find_option(flags, l->words[at]);
        if (flag && tells_of_coordinator(flag))
            l->channel_words[l->channel_count++] = l->words[at];
        operands += !flag && l->words[at][0] != '-';
        bool opens = flag && !open && flag->kind != GW_FLAG_SWITCH && !strchr(l->words[at], '=');
        open = opens ? flag : NULL;
    }
    if (!open && strchr(l->typed, '=') && (open = find_option(flags, l->typed)))
        l->typed = strchr(l->typed, '=') + 1;
    if (open)
        l->wanted = open->placeholder;
    else if (l->typed[0] != '-')
        l->wanted = find_operand(flags, operands);
    for (; !open && !l->wanted && flags->name; flags++)
        if (flags->name[0] == '-')
            offer_word(l->typed, flags->name);
}

static void complete(const char *text) {
    line l = {0};
    split(&l, text);
    gw_error ignored;
    gw_invocation invocation = {.count = l.count, .arguments = l.words};
    if (l.count == 0 || gw_command_find(&invocation, &ignored) != GW_OK) {
        offer_commands(&l);
        return;
    }
    for (int at = 0; at < l.count; at++) {
        if (strcmp(l.words[at], "--") == 0) { /* the user's own command follows */
            puts(PATHS);
            return;
        }
    }
    l.count = invocation.count;
    memmove(l.words, invocation.arguments, (size_t)l.count * sizeof *l.words);
    invocation.inspector = (gw_flag_inspector){read_flags, &l};
    invocation.command->run(&invocation, &ignored);
    if (!l.wanted)
        return;
    if (strcmp(l.wanted, "JOB") == 0 || strcmp(l.wanted, "NODE") == 0)
        offer_names(&l, invocation.command, l.wanted[0] == 'J');
    else if (strcmp(l.wanted, "KEY=VALUE") == 0)
        offer_settings(l.typed);
    else if (strcmp(l.wanted, "SHELL") == 0)
        offer_word(l.typed, "bash");
    else if (strstr(l.wanted, "DIR") || strstr(l.wanted, "FILE") || strstr(l.wanted, ".yaml"))
        puts(PATHS);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *shell = NULL, *text = NULL;
    const gw_flag flags[] = {{"SHELL", NULL, GW_FLAG_TEXT, &shell, "bash"},
                             {"--line", "TEXT", GW_FLAG_TEXT, &text,
                              "print what may come next there, as the script asks"},
                             {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    if (strcmp(shell, "bash") != 0)
        return gw_fail(error, GW_INVALID, "there is completion for bash, but not for '%s'", shell);
    if (text)
        complete(text);
    else
        fputs(script, stdout);
    return GW_OK;
}

const gw_command gw_completion_command = {"completion", "Print the script for a shell's Tab key",
                                          GW_COMMAND_LOCAL, .run = run};
