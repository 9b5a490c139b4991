// Makes the common calls with Daytona's TypeScript SDK, and prints what they gave. The argument is the SDK's folder.
import { mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const { Daytona, Image } = createRequire(`${process.argv[2]}/`)("@daytonaio/sdk");
const awkward = `it's "a" $b (é) 名前`;
const failure = (call) => call.then(() => "none", (error) => error.constructor.name);
const daytona = new Daytona();
const seen = {};

const box = await daytona.create({ language: "python", labels: { job: awkward }, envVars: { A: awkward } });
const { process: commands, fs, git } = box;
const ran = await commands.executeCommand('echo "$A $B"; pwd; exit 3', "/usr", { B: "b" });
seen.exec = [ran.exitCode, ran.result];
seen.code = (await commands.codeRun("print(6 * 7)")).result;

await commands.createSession("s");
await commands.executeSessionCommand("s", { command: "cd /usr; kept=yes" });
const { cmdId } = await commands.executeSessionCommand("s", { command: "echo $kept $PWD; echo é >&2", runAsync: true });
seen.followed = ["", ""];
await commands.getSessionCommandLogs("s", cmdId, (text) => (seen.followed[0] += text), (text) => (seen.followed[1] += text));
seen.logs = (await commands.getSessionCommandLogs("s", cmdId)).stdout;

let shown = "";
const terminal = await commands.createPty({ id: "t", envs: { C: "c" }, onData: (data) => (shown += Buffer.from(data)) });
await terminal.sendInput("echo typed-$C; exit 7\n");
seen.terminal = [(await terminal.wait()).exitCode, shown.includes("typed-c")];

await git.init("repo");
await fs.uploadFile(Buffer.from(awkward), `repo/${awkward}`);
seen.file = (await fs.downloadFile(`repo/${awkward}`)).toString();
seen.listed = (await fs.listFiles("repo")).map((file) => file.name);
await git.add("repo", ["."]);
seen.staged = (await git.status("repo")).fileStatus.map((file) => [file.name, file.staging]);
seen.preview = new URL((await box.getPreviewLink(3000)).url).hostname.replace(box.id, "ID");

await box.stop();
seen.states = [box.state];
await box.start();
for await (const each of daytona.list({ labels: { job: awkward } })) seen.states.push(each.state);
seen.errors = [await failure(fs.getFileDetails("missing")), await failure(commands.executeCommand("sleep 9", "/", {}, 1))];
await box.delete();
seen.errors.push(await failure(daytona.get(box.id)));

mkdirSync("site");
writeFileSync("site/page", "built in");
const built = await daytona.create({ image: Image.base("alpine:3").addLocalDir("site", "/srv") }, { timeout: 600 });
await built.process.createSession("s");
seen.image = (await built.process.executeSessionCommand("s", { command: "cat /srv/page" })).stdout;
seen.found = await built.fs.findFiles("/srv", "built");
await built.delete();

console.log(JSON.stringify(seen));
process.exit(0);
