"""The Bash scripts behind a session.

A session is a folder, and has no process of its own: harnesses open one for each command and never close it. Each
command runs in a new shell, which restores what the last one saved. It leaves these files:

    ID.command  ID.stdout  ID.stderr  ID.output  ID.exit.STATUS
"""

# Holds the session's folder, and is inherited by all that its commands start.
SESSION_VARIABLE = "SANDYARD_SESSION"
# PID:ID of the command that must end first.
AFTER_VARIABLE = "SANDYARD_AFTER"

# Arguments: the command's id, and its text in pieces.
RUN = r"""
__folder=${0%/*} __log=${0%/*}/$1
shift
printf -v __command %s "$@"
set --
chmod 700 "$__folder"
while [[ $SANDYARD_AFTER ]] && grep -qsa "${SANDYARD_AFTER#*:}" "/proc/${SANDYARD_AFTER%:*}/cmdline"; do
  sleep 0.05
done
__inherited=$(compgen -e)

__is_saved_variable() {
  case $1 in
    __* | _ | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH* | EUID | FUNCNAME) return 1 ;;
    GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID) return 1 ;;
    SANDYARD_AFTER | SANDYARD_COMMAND | SANDYARD_SESSION) return 1 ;;
  esac
}

__save() {
  [[ ${__saved-} ]] && return
  __saved=1
  set +o >|"$__folder/options"
  set +euxv
  {
    shopt -p
    umask -p
    printf 'cd -- %q\n' "$PWD"
    while IFS= read -r __name; do
      __is_saved_variable "$__name" && printf 'unset -v %q\n' "$__name"
    done <<<"$__inherited"
    while IFS= read -r __name; do
      __is_saved_variable "$__name" && declare -p "$__name"
    done < <(compgen -v)
    declare -f
    alias -p
  } >|"$__folder/state"
}

# The output goes through pipes, as `> /dev/stderr` would empty a file. Descriptor 9 brings back the exit status, and
# closes once the logs are whole. What was left running in the background keeps it open, and goes on being logged.
exec 7<&0 8>&1
exec 9< <(
  exec 9>&1
  {
    {
      (
        { . "$__folder/state"; trap '{ __save; } 2>/dev/null' EXIT; . "$__folder/options"; } 2>/dev/null
        eval "$__command"
        { __status=$?; __save; } 2>/dev/null
        exit "$__status"
      ) <&7 2>&1 >&6 6>&- 7<&- 8>&- 9>&-
      echo $? >&9
    } | tee -a "$__log.stderr" "$__log.output" >&2
  } 6>&1 | tee -a "$__log.stdout" "$__log.output" >&8
)
read -r -u 9 __status || __status=137
read -r -u 9 -t 1
: >"$__log.exit.$__status"
exit "$__status"
"""

# Arguments: the path of a command's logs without their ending, and its pid.
FOLLOW = r"""
exec 3<>"$1.stdout" 4<>"$1.stderr"
while grep -qsa "${1##*/}" "/proc/$2/cmdline"; do cat <&3; cat <&4 >&2; sleep 0.1; done
cat <&3; cat <&4 >&2
"""

# Arguments: the path of a command's logs without their ending, and the text to add.
ECHO = r"""printf %s "$2" | tee -a "$1.stdout" >>"$1.output" """

# Argument: the session's folder. It ends what the session's commands left in the background, and removes the folder.
DELETE = r"""
for file in $(grep -lsaF "SANDYARD_SESSION=$1/" /proc/[0-9]*/environ); do
  pid=${file#/proc/}; kill -9 "${pid%/*}" 2>/dev/null
done
rm -rf "$1"
"""
